#pragma once

#include "autograd/var.h"

namespace tapeformer {

// From [batch, length, channels] to [batch, ceil(length / stride), width * channels]. Row t holds
// the `width` rows that are centred on row t * stride, with zeros past the ends. A linear layer on
// these is a convolution, which so runs on the matrix kernels in both directions.
Var windows(const Var& x, int64_t width, int64_t stride);

}  // namespace tapeformer
