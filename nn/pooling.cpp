#include "nn/pooling.h"

#include <algorithm>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/kernels.h"

namespace tapeformer {

// Every kind is a weighted sum over the positions.
Var pool(const Var& hidden, const Tensor& lengths, Pooling kind) {
  if (kind == Pooling::kNone) return hidden;
  const int64_t batch = hidden.shape()[0], length = hidden.shape()[1], width = hidden.shape()[2];
  std::vector<float> shares(batch * length);
  for (int64_t row = 0; row < batch; ++row) {
    const int64_t own = std::clamp<int64_t>(lengths ? lengths.ints()[row] : length, 1, length);
    const int64_t count = kind == Pooling::kMean ? own : 1;
    std::fill_n(shares.begin() + row * length + (kind == Pooling::kLast ? own - 1 : 0), count,
                1 / static_cast<float>(count));
  }
  const Tensor weights = Tensor::from_floats({batch, length}, shares);
  const Tensor y = Tensor::empty({batch, width});
  kernels().matmul({.a = weights,
                    .b = hidden.value(),
                    .batch = batch,
                    .m = 1,
                    .n = width,
                    .k = length,
                    .out = {y}});
  return apply_op({"pool", {hidden}, PoolAttributes{lengths, kind}}, y, [=](const Gradients& g) {
    kernels().matmul({.a = weights,
                      .b = g.output(),
                      .batch = batch,
                      .m = length,
                      .n = width,
                      .k = 1,
                      .out = g.input(0)});
  });
}

// The L2 norm is the RMS times the root of the width.
Var unit_length(const Var& x) {
  const int64_t width = x.value().columns();
  const Var gain(Tensor::full({width}, 1 / std::sqrt(static_cast<float>(width))));
  return norm(x, gain, {}, {NormKind::kRmsNorm, 1e-24F});
}

}  // namespace tapeformer
