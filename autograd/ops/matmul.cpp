// Matrix products.

#include "autograd/gradient_slot.h"
#include "autograd/ops/support.h"

namespace tapeformer {
namespace {

// In f32, with its matrices repeated to fill the leading axes of `stack`.
Tensor repeated_matrices(const Tensor& x, const Shape& stack) {
  const Shape shape = stack.with(-2, x.shape()[-2]).with(-1, x.shape()[-1]);
  if (shape.elements() == x.elements()) return x.to(DType::kF32).reshaped(shape);
  Tensor result = Tensor::empty(shape);
  kernels().copy({shape, broadcast(x.to(DType::kF32), shape.rank()), contiguous(result)});
  return result;
}

Var without_axis(const Var& x, int axis) {
  std::vector<int64_t> sizes(x.shape().begin(), x.shape().end());
  sizes.erase(sizes.begin() + x.shape().index_of(axis));
  return reshape(x, Shape(sizes));
}

}  // namespace

Var matmul(const Var& a, const Var& b) {
  check_real("matmul", a);
  check_real("matmul", b);
  const Shape left = a.shape(), right = b.shape();
  check(left.rank() > 0 && right.rank() > 0 && left[-1] == right[right.rank() == 1 ? 0 : -2],
        "matmul: {} by {}. It needs [..., m, k] by [..., k, n]", left, right);
  const int64_t k = left[-1];
  if (right.rank() == 1) return without_axis(matmul(a, reshape(b, {k, 1})), -1);
  if (left.rank() == 1) return without_axis(matmul(reshape(a, {1, k}), b), -2);
  const Shape stack =
      broadcast_shape("matmul", left.with(-2, 1).with(-1, 1), right.with(-2, 1).with(-1, 1));
  const bool shared = right.rank() == 2;  // then all of a's leading axes are rows
  const Tensor x = repeated_matrices(a.value(), stack);
  const Tensor w = shared ? b.value().to(DType::kF32) : repeated_matrices(b.value(), stack);
  const int64_t n = right[-1];
  const int64_t batch = shared ? 1 : stack.elements();
  const int64_t m = shared ? stack.elements() * left[-2] : left[-2];
  const Tensor y = Tensor::empty(x.shape().with(-1, n));
  kernels().matmul({.a = x, .b = w, .batch = batch, .m = m, .n = n, .k = k, .out = {y}});
  return apply_op({"matmul", {a, b}}, y, [=](const Gradients& g) {
    // Either input may be bf16, which an f32 product cannot write.
    if (g.wanted(0)) {
      const Tensor dx = empty_like(x);
      kernels().matmul({.a = g.output(),
                        .b = w,
                        .batch = batch,
                        .m = m,
                        .n = k,
                        .k = n,
                        .transpose_b = true,
                        .out = {dx}});
      g.add(0, sum_to(dx, left));
    }
    if (g.wanted(1)) {
      const Tensor dw = empty_like(w);
      kernels().matmul({.a = x,
                        .b = g.output(),
                        .batch = batch,
                        .m = k,
                        .n = n,
                        .k = m,
                        .transpose_a = true,
                        .out = {dw}});
      g.add(1, sum_to(dw, right));
    }
  });
}

Var linear(const Var& x, const Var& weight, const Var& bias) {
  return linear(x, weight, bias, Precision::operands());
}

Var linear(const Var& x, const Var& weight, const Var& bias, DType dtype) {
  check_real("linear", x);
  check_real("linear", weight);
  check(weight.shape().rank() == 2 && x.shape().rank() > 0 && x.shape()[-1] == weight.shape()[1] &&
            x.shape()[-1] > 0,
        "linear: an input of {} does not fit a weight of {}, which is [outputs, inputs]", x.shape(),
        weight.shape());
  const int64_t rows = x.value().rows();
  const int64_t outputs = weight.shape()[0];
  const int64_t inputs = weight.shape()[1];
  check_vector("linear", "bias", bias, outputs);
  const DType operands = Precision::operands();
  const bool int16 = Precision::current() == DType::kInt16;
  const Tensor in = x.value().to(operands);
  const Tensor w = TensorInternals::operand(weight.value(), operands);
  const Tensor y = Tensor::empty(x.shape().with(-1, outputs), dtype);
  kernels().matmul({.a = in,
                    .b = w,
                    .m = rows,
                    .n = outputs,
                    .k = inputs,
                    .transpose_b = true,
                    .bias = bias.value(),
                    .out = {y},
                    .int16 = int16});
  const Tensor saved = weight.needs_gradient() ? in : Tensor();  // a frozen weight needs none
  Var result = apply_op({"linear", {x, weight, bias}}, y, [=](const Gradients& g) {
    const Tensor dy = g.output().to(operands);
    kernel::LinearGradients wanted;
    if (const Destination dbias = g.input(2))
      wanted.bias = {.x = g.output(), .count = rows, .inner = outputs, .out = dbias};
    if (const Destination dw = g.input(1)) {
      wanted.weight = {.a = dy,
                       .b = saved,
                       .m = outputs,
                       .n = inputs,
                       .k = rows,
                       .transpose_a = true,
                       .out = dw,
                       .int16 = int16};
    }
    if (const Destination dx = g.input(0)) {
      wanted.input = {
          .a = dy, .b = w, .m = rows, .n = inputs, .k = outputs, .out = dx, .int16 = int16};
    }
    kernels().linear_backward(wanted);
  });
  // A bias sums the gradient before it is rounded.
  if (result.needs_gradient() && !bias.needs_gradient() && operands == DType::kBF16)
    GradientSlot::of(result)->will_round_to(operands);
  return result;
}

}  // namespace tapeformer
