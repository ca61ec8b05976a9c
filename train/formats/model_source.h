#pragma once

#include <functional>

#include "nn/transformer.h"
#include "train/config/config.h"
#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

// What the reader of a format finds.
struct ModelSource {
  Config config;
  std::optional<Tokenizer> tokenizer;
  std::string why_no_tokenizer = "none is stored with it";
  std::function<void(Transformer&)> read_weights;
  uint32_t data_fingerprint = 0;  // of what it was trained on
};

}  // namespace tapeformer
