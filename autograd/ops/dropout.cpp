#include "autograd/ops/support.h"

namespace tapeformer {

Var dropout(const Var& x, float rate, const Tensor& keys, uint32_t site) {
  check_real("dropout", x);
  check(rate >= 0 && rate < 1, "dropout: the rate must be in [0, 1), not {}", rate);
  check_ids("dropout", "keys", keys);
  check(x.shape().rank() >= 2 && keys.shape() == Shape{x.shape()[0], 2},
        "dropout: keys of {} for an input of {}. It needs [sequences, 2] for [sequences, ...]",
        keys.shape(), x.shape());
  if (rate == 0 || x.shape().elements() == 0) return x;
  const Tensor y = empty_like(x.value());
  kernels().dropout({x.value(), keys, site, rate, {y}});
  return apply_op({"dropout", {x}, rate}, y, [=](const Gradients& g) {
    kernels().dropout({g.output(), keys, site, rate, g.input(0)});
  });
}

}  // namespace tapeformer
