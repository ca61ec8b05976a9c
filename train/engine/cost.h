#pragma once

// What a config will cost, worked out from what its modules report before anything is allocated.

#include "nn/transformer.h"
#include "train/config/config.h"

namespace tapeformer {

// The matrix work of forward and backward for each token of a full context. Attention counts the
// keys that its mask lets it see. An encoder-decoder reads a full context in each stack, and that
// makes two tokens.
double training_flops_per_token(const Transformer& model);

// Layers declare their cost, but a block may also call attention or matmul itself. This finds such
// products by running the blocks on a few tokens, and adds them to the model's cost.
void count_undeclared_flops(const Transformer& model);

// The peak memory of training: of its tensors, and of the whole process without its data.
double training_tensor_bytes(const Config& config, const Transformer& model, DType precision);
double training_memory_bytes(const Config& config, const Transformer& model, DType precision);

// Throws an InputError, with the estimate and the remedies, if that is more than there is.
void check_memory(const Config& config, const Transformer& model, DType precision);

// The estimate, the limit and a remedy, for when memory is short.
std::string memory_advice(const Config& config, const Transformer& model, DType precision);

}  // namespace tapeformer
