#pragma once

// BERT's classifiers read the first token, in every library. With a few rows, the mean of all the
// tokens is a far better feature, and there are too few steps to teach the first token to gather
// it. With many, it is still better for a model that was trained on it. So the model gains a block
// that starts by doing just that, and still exports as its own type.

#include "nn/transformer.h"

namespace tapeformer {

// Whether `now`, a classifier that starts from `before`, can use such a block and would gain by it.
bool needs_pooling_block(const ModelConfig& before, const ModelConfig& now);

// Sets the last block so that it gives each token the normalised mean of them all: its attention is
// uniform, and outweighs the token's own state. Returns what its parameters' names start with.
std::string wire_pooling_block(const Transformer& model);

}  // namespace tapeformer
