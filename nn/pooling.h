#pragma once

#include "autograd/var.h"
#include "nn/config.h"

namespace tapeformer {

// One vector for each sequence: from [batch, length, width] to [batch, width]. `lengths` counts the
// tokens that are not padding, and may be undefined. With Pooling::kNone, it returns `hidden`.
Var pool(const Var& hidden, const Tensor& lengths, Pooling kind);

// Each row divided by its L2 norm.
Var unit_length(const Var& x);

// What a Recorder gets with the op "pool".
struct PoolAttributes {
  Tensor lengths;
  Pooling kind;
};

}  // namespace tapeformer
