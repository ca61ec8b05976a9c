#pragma once

// What a config will cost, worked out from its shapes before anything is allocated.

#include "nn/transformer.h"
#include "train/config.h"

namespace tapeformer {

// All but those of the experts that a token does not go through.
int64_t active_parameters(const Transformer& model);

// The matrix work of forward and backward for each token of a full context. Attention counts the
// keys that its mask lets it see. An encoder-decoder reads a full context in each stack, and that
// makes two tokens.
double training_flops_per_token(const Transformer& model);

// The peak resident memory of training, without the data.
double training_memory_bytes(const Config& config, const Transformer& model, DType precision);

// Throws an InputError, with the estimate and the remedies, if that is more than there is.
void check_memory(const Config& config, const Transformer& model, DType precision);

}  // namespace tapeformer
