#pragma once

#include <functional>

#include "nn/transformer.h"
#include "train/config/config.h"
#include "train/formats/metadata.h"

namespace tapeformer {

// A model on disk, as the reader of its format finds it. Its weights are not read yet.
struct StoredModel {
  Config config;
  std::optional<Tokenizer> tokenizer;
  std::string why_no_tokenizer = "none is stored with it";
  std::function<void(Transformer&)> read_weights;
  uint32_t data_fingerprint = 0;  // of what it was trained on
  ModelMetadata metadata;
  // For a Hugging Face folder: the rows of its embedding, which may go on past the tokenizer's last
  // id.
  std::optional<int64_t> stored_vocabulary;
  // If it was trained with LoRA: `read_weights` merges the adapters in, and this gives them apart.
  LoraConfig lora;
  std::function<std::unique_ptr<Transformer>()> load_with_adapters;
  Paths read_from;   // the checkpoint, or the folder and an adapter's base, as absolute paths
  DataConfig input;  // how to read the files that a command gives it

  // Throws an InputError if it has none.
  const Tokenizer& text_tokenizer() const {
    if (tokenizer) return *tokenizer;
    throw InputError(
        "this model works from ids only, as in 'logits --ids', since it has no tokenizer that can "
        "be used: " +
        why_no_tokenizer);
  }
};

}  // namespace tapeformer
