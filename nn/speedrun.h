#pragma once

// `model.block: speedrun`: the standard block with a token shift, value embeddings and a bigram
// table. Each has a key, and docs/pretraining.md says what it gains.

#include "nn/block.h"

namespace tapeformer {

BlockFunction speedrun_block(const Module& parent, std::string_view name, const ModelConfig& config,
                             const BlockOptions& options);
BlockTraits speedrun_traits();

}  // namespace tapeformer
