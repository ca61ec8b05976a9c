// Element-wise arithmetic, comparisons and choices, with broadcasting.

#include <algorithm>
#include <cmath>

#include "autograd/ops/support.h"

namespace tapeformer {
namespace {

using kernel::BinaryOp;

// The size of `shape` along an axis of a result of `rank` axes; missing leading axes have size 1.
int64_t aligned_size(const Shape& shape, int axis, int rank) {
  return axis < rank - shape.rank() ? 1 : shape[axis - rank];
}

Tensor compute(std::string_view name, BinaryOp op, const Tensor& a, const Tensor& b) {
  const Shape shape = broadcast_shape(name, a.shape(), b.shape());
  Tensor result = Tensor::empty(shape, a.dtype() == b.dtype() ? a.dtype() : DType::kF32);
  kernels().binary({op, broadcast(a, shape.rank()), broadcast(b, shape.rank()), {result}});
  return result;
}

Tensor times(const Tensor& a, const Tensor& b) {
  return compute("multiply", BinaryOp::kMultiply, a, b);
}

Tensor scaled(const Tensor& x, float factor) {
  Tensor result = empty_like(x);
  kernels().combine({.a = x, .a_scale = factor, .out = {result}});
  return result;
}

Var binary(std::string_view name, BinaryOp op, const Var& a, const Var& b, Backward backward) {
  check_real(name, a);
  check_real(name, b);
  return apply_op({name, {a, b}}, compute(name, op, a.value(), b.value()), std::move(backward));
}

// A mask or indices as f32, and other values as they are.
Tensor as_real(std::string_view op, const Var& x) {
  check_present(op, x);
  if (x.value().dtype() != DType::kI32) return x.value();
  Tensor result = Tensor::empty(x.shape());
  kernels().convert(x.value(), result);
  return result;
}

}  // namespace

Shape broadcast_shape(std::string_view op, const Shape& a, const Shape& b) {
  const int rank = std::max(a.rank(), b.rank());
  std::vector<int64_t> sizes;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t left = aligned_size(a, axis, rank);
    const int64_t right = aligned_size(b, axis, rank);
    check(left == right || left == 1 || right == 1,
          "{}: the shapes {} and {} do not broadcast. Counted from the end, their sizes must be "
          "equal or 1",
          op, a, b);
    sizes.push_back(left == 1 ? right : left);
  }
  return Shape(sizes);
}

kernel::Strided broadcast(const Tensor& tensor, int rank) {
  kernel::Strided view{tensor};
  int64_t step = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    const int64_t size = aligned_size(tensor.shape(), axis, rank);
    view.strides[axis] = size == 1 ? 0 : step;
    step *= size;
  }
  return view;
}

Tensor sum_to(Tensor gradient, const Shape& shape) {
  const int rank = gradient.shape().rank();
  for (int axis = 0; axis < rank; ++axis) {
    if (gradient.shape()[axis] == aligned_size(shape, axis, rank)) continue;
    kernel::Sum call = sum_over(gradient, axis, axis + 1);
    gradient = call.out.tensor = Tensor::empty(gradient.shape().with(axis, 1));
    kernels().sum(call);
  }
  return gradient.reshaped(shape);
}

Var operator+(const Var& a, const Var& b) {
  return binary("add", BinaryOp::kAdd, a, b, [a = a.shape(), b = b.shape()](const Gradients& g) {
    if (g.wanted(0)) g.add(0, sum_to(g.output(), a));
    if (g.wanted(1)) g.add(1, sum_to(g.output(), b));
  });
}

Var operator-(const Var& a, const Var& b) {
  return binary("subtract", BinaryOp::kSubtract, a, b,
                [a = a.shape(), b = b.shape()](const Gradients& g) {
                  if (g.wanted(0)) g.add(0, sum_to(g.output(), a));
                  if (g.wanted(1)) g.add(1, scaled(sum_to(g.output(), b), -1));
                });
}

Var operator*(const Var& a, const Var& b) {
  return binary("multiply", BinaryOp::kMultiply, a, b,
                [a = a.value(), b = b.value()](const Gradients& g) {
                  if (g.wanted(0)) g.add(0, sum_to(times(g.output(), b), a.shape()));
                  if (g.wanted(1)) g.add(1, sum_to(times(g.output(), a), b.shape()));
                });
}

Var operator/(const Var& a, const Var& b) {
  return binary("divide", BinaryOp::kDivide, a, b,
                [a = a.value(), b = b.value()](const Gradients& g) {
                  const Tensor over_b = compute("divide", BinaryOp::kDivide, g.output(), b);
                  if (g.wanted(0)) g.add(0, sum_to(over_b, a.shape()));
                  if (!g.wanted(1)) return;
                  const Tensor ratio = compute("divide", BinaryOp::kDivide, a, b);
                  g.add(1, scaled(sum_to(times(over_b, ratio), b.shape()), -1));
                });
}

Var operator+(const Var& a, float b) { return a + scalar(b); }
Var operator-(const Var& a, float b) { return a - scalar(b); }
Var operator*(const Var& a, float b) { return a * scalar(b); }
Var operator/(const Var& a, float b) { return a / scalar(b); }
Var operator+(float a, const Var& b) { return scalar(a) + b; }
Var operator-(float a, const Var& b) { return scalar(a) - b; }
Var operator*(float a, const Var& b) { return scalar(a) * b; }
Var operator/(float a, const Var& b) { return scalar(a) / b; }
Var operator-(const Var& x) { return x * -1; }

Var compare(const Var& a, Comparison comparison, const Var& b) {
  using enum Comparison;
  if (comparison == kGreater) return compare(b, kLess, a);
  if (comparison == kGreaterOrEqual) return compare(b, kLessOrEqual, a);
  const BinaryOp op = comparison == kLess          ? BinaryOp::kLess
                      : comparison == kLessOrEqual ? BinaryOp::kLessOrEqual
                      : comparison == kEqual       ? BinaryOp::kEqual
                                                   : BinaryOp::kNotEqual;
  const Tensor holds = compute("compare", op, as_real("compare", a), as_real("compare", b));
  const Tensor mask = Tensor::empty(holds.shape(), DType::kI32);
  kernels().convert(holds.to(DType::kF32), mask);
  return apply_op({"compare", {Var(a.value()), Var(b.value())}, comparison}, mask, {});
}

Var where(const Var& condition, const Var& a, const Var& b) {
  check_real("where", a);
  check_real("where", b);
  const Tensor mask = as_real("where", condition);
  const auto keep = [mask](BinaryOp op, const Tensor& x) { return compute("where", op, x, mask); };
  const Tensor y = compute("where", BinaryOp::kAdd, keep(BinaryOp::kKeepIf, a.value()),
                           keep(BinaryOp::kKeepUnless, b.value()));
  return apply_op({"where", {Var(condition.value()), a, b}}, y,
                  [keep, a = a.shape(), b = b.shape()](const Gradients& g) {
                    if (g.wanted(1)) g.add(1, sum_to(keep(BinaryOp::kKeepIf, g.output()), a));
                    if (g.wanted(2)) g.add(2, sum_to(keep(BinaryOp::kKeepUnless, g.output()), b));
                  });
}

// In both, the inner `where` lets a NaN in b through, as the outer one does a NaN in a.
Var maximum(const Var& a, const Var& b) {
  return where(compare(a, Comparison::kLess, b), b, where(compare(b, Comparison::kEqual, b), a, b));
}

Var minimum(const Var& a, const Var& b) {
  return where(compare(b, Comparison::kLess, a), b, where(compare(b, Comparison::kEqual, b), a, b));
}

Var clamp(const Var& x, float low, float high) {
  check_real("clamp", x);
  check(low <= high, "clamp: the lower limit, {}, must not be above the upper one, {}", low, high);
  const auto limited = [](const Var& y, Comparison beyond, const Var& limit) {
    return where(compare(y, beyond, limit), limit, y);
  };
  const Var raised = low == -INFINITY ? x : limited(x, Comparison::kLess, scalar(low));
  return high == INFINITY ? raised : limited(raised, Comparison::kGreater, scalar(high));
}

}  // namespace tapeformer
