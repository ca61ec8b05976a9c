#pragma once

// A tokenizer as llama.cpp and Ollama read it.

#include "train/formats/gguf_keys.h"
#include "train/formats/stored_model.h"

namespace tapeformer {

// Whether its tokens are single characters or bytes, so that it does not matter how text is split.
bool has_no_merges(const TokenizerTables& tables);

// What would make llama.cpp give other ids, or stop elsewhere.
std::vector<std::string> gguf_vocabulary_obstacles(const Tokenizer& tokenizer,
                                                   const ModelConfig& model);

// Writes the keys under tokenizer.ggml, and returns the number of tokens. The readers may need a
// few that the model lacks, which follow the model's own.
int64_t describe_gguf_vocabulary(GgufKeys& keys, const StoredModel& source);

}  // namespace tapeformer
