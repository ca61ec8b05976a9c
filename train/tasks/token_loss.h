#pragma once

// Cross-entropy over the vocabulary. The head runs on the scored positions only, a chunk of them at
// a time, so the logits of a whole batch are never in memory.

#include "train/data/batch.h"

namespace tapeformer {

// As Task::loss. The head's backward pass has already run when this returns.
Var token_loss(const Transformer& model, const Batch& batch, const LossOptions& options);

struct TokenPredictions {
  double nats = 0;  // summed
  Ids likeliest;    // for each target, in order
};
TokenPredictions predict_tokens(const Transformer& model, const Batch& batch);

// How many positions' logits are in memory at once.
int64_t head_chunk_rows(const ModelConfig& model);

}  // namespace tapeformer
