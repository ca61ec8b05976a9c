#pragma once

#include "train/config/config.h"
#include "train/data/source.h"

namespace tapeformer {

// All of these files and folders. This and read_corpus note, in one line, what they read.
Split open_data(const Paths& paths, const Config& config, const OpenSource& open);

struct Corpus {
  Split training, validation;

  // Changes when the text or its split does, and not when only its files' names or encoding do.
  uint32_t fingerprint() const;
};

Corpus read_corpus(const Config& config, const OpenSource& open);

// The tokenizer that data.tokenizer names. A new BPE leaves room for `specials` more tokens.
Tokenizer plain_tokenizer(const Config& config, const Corpus& corpus, int64_t specials);

}  // namespace tapeformer
