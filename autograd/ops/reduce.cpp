// Sums, means and running sums.

#include "autograd/ops/support.h"

namespace tapeformer {
namespace {

// Over the axes [first, end), which are dropped.
Var reduce(std::string_view name, const Var& x, int first, int end) {
  check_real(name, x);
  std::vector<int64_t> kept(x.shape().begin(), x.shape().end());
  kept.erase(kept.begin() + first, kept.begin() + end);
  kernel::Sum call = sum_over(x.value(), first, end);
  if (name == "mean") call.scale = 1 / static_cast<float>(call.count);
  call.out = {Tensor::empty(Shape(kept))};
  kernels().sum(call);
  return apply_op(
      {name, {x}, std::pair(first, end)}, call.out.tensor,
      [shape = Shape{call.outer, call.count, call.inner}, scale = call.scale](const Gradients& g) {
        const Tensor share = empty_like(g.output());
        kernels().combine({.a = g.output(), .a_scale = scale, .out = {share}});
        const Destination dx = g.input(0);
        kernels().copy(
            {shape, {share, {shape[2], 0, 1}}, contiguous(dx.tensor.reshaped(shape)), dx.add});
      });
}

Var reduce(std::string_view name, const Var& x, int axis) {
  const int index = x.shape().index_of(axis);
  return reduce(name, x, index, index + 1);
}

}  // namespace

Var sum(const Var& x) { return reduce("sum", x, 0, x.shape().rank()); }
Var sum(const Var& x, int axis) { return reduce("sum", x, axis); }
Var mean(const Var& x) { return reduce("mean", x, 0, x.shape().rank()); }
Var mean(const Var& x, int axis) { return reduce("mean", x, axis); }

Var cumsum(const Var& x, int axis) {
  check_real("cumsum", x);
  axis = x.shape().index_of(axis);
  const auto running_sums = [axis](const Tensor& terms, bool reverse) {
    const kernel::Sum lines = sum_over(terms.to(DType::kF32), axis, axis + 1);
    Tensor sums = Tensor::empty(terms.shape());
    kernels().cumsum({lines.x, lines.outer, lines.count, lines.inner, reverse, sums});
    return sums;
  };
  return apply_op({"cumsum", {x}, axis}, running_sums(x.value(), false),
                  [running_sums](const Gradients& g) { g.add(0, running_sums(g.output(), true)); });
}

}  // namespace tapeformer
