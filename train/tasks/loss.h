#pragma once

#include "train/data/batch.h"

namespace tapeformer {

// The sum of the batch's losses, as a scalar. The head runs on the scored positions only, a chunk
// of them at a time, so the logits of a whole batch are never in memory.
Tensor batch_loss(const Transformer& model, const Batch& batch);

// The same, and adds `weight` times its gradient to the parameters' gradients.
Tensor backpropagate(const Transformer& model, const Batch& batch, const LossOptions& options,
                     float weight);

// How many positions' logits are in memory at once.
int64_t head_chunk_rows(const ModelConfig& model);

}  // namespace tapeformer
