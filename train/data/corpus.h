#pragma once

#include "train/config.h"
#include "train/data/tokenizer.h"

namespace tapeformer {

// Data as text: the documents of running text, or pairs as source, target, source, target, ...
struct Texts {
  std::string name;  // for messages, such as "the validation split of input.txt"
  std::vector<std::string> items;
};

// Reads files and folders in the form that the config's objective takes.
Texts read_texts(const Paths& paths, const Config& config);

struct Corpus {
  Texts training, validation;

  // Changes when the text or its split does, and not when only its files' names or encoding do.
  uint32_t fingerprint() const;
};

Corpus read_corpus(const Config& config);

// The tokenizer that data.tokenizer names, with the objective's special tokens.
Tokenizer make_tokenizer(const Config& config, const Corpus& corpus);

}  // namespace tapeformer
