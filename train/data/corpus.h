#pragma once

#include "train/config/config.h"
#include "train/data/source.h"

namespace tapeformer {

// All of these files and folders, in the form that they and the config's objective call for.
Split open_data(const Paths& paths, const Config& config);

struct Corpus {
  Split training, validation;

  // Changes when the text or its split does, and not when only its files' names or encoding do.
  uint32_t fingerprint() const;
};

Corpus read_corpus(const Config& config);

// The tokenizer that data.tokenizer names, with the objective's special tokens.
Tokenizer make_tokenizer(const Config& config, const Corpus& corpus);

std::unique_ptr<Dataset> make_dataset(const Split& split, const Config& config,
                                      const Tokenizer& tokenizer, Need need = Need::kFullWindow);

}  // namespace tapeformer
