// Ops that only move elements.

#include "autograd/ops/support.h"

namespace tapeformer {
namespace {

kernel::Strided swapped(const Tensor& tensor, int first, int second) {
  kernel::Strided view = contiguous(tensor);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}

kernel::Strided from_index(const Tensor& tensor, int axis, int64_t begin) {
  kernel::Strided view = contiguous(tensor);
  view.offset = begin * view.strides[axis];
  return view;
}

}  // namespace

Var cast(const Var& x, DType dtype) {
  check_present("cast", x);
  if (x.value().dtype() == dtype) return x;
  if (dtype == DType::kI32 || x.value().dtype() == DType::kI32) {
    const Tensor y = Tensor::empty(x.shape(), dtype == DType::kI32 ? dtype : DType::kF32);
    kernels().convert(dtype == DType::kI32 ? x.value().to(DType::kF32) : x.value(), y);
    return apply_op({"cast", {Var(x.value())}}, y.to(dtype), {});
  }
  return apply_op({"cast", {x}}, x.value().to(dtype),
                  [](const Gradients& g) { g.add(0, g.output()); });
}

Var reshape(const Var& x, const Shape& shape) {
  check_present("reshape", x);
  return apply_op(
      {"reshape", {x}}, x.value().reshaped(shape),
      [shape = x.shape()](const Gradients& g) { g.add(0, g.output().reshaped(shape)); });
}

Var transpose(const Var& x, int first_axis, int second_axis) {
  check_present("transpose", x);
  const int first = x.shape().index_of(first_axis);
  const int second = x.shape().index_of(second_axis);
  const Tensor y = Tensor::empty(
      x.shape().with(first, x.shape()[second]).with(second, x.shape()[first]), x.value().dtype());
  kernels().copy({y.shape(), swapped(x.value(), first, second), contiguous(y)});
  return apply_op({"transpose", {x}, std::pair(first, second)}, y, [=](const Gradients& g) {
    const Destination dx = g.input(0);
    kernels().copy(
        {dx.tensor.shape(), swapped(g.output(), first, second), contiguous(dx.tensor), dx.add});
  });
}

Var slice(const Var& x, int axis, int64_t begin, int64_t end) {
  check_present("slice", x);
  axis = x.shape().index_of(axis);
  check(0 <= begin && begin <= end && end <= x.shape()[axis],
        "slice: [{}, {}) is not within axis {} of {}", begin, end, axis, x.shape());
  const Tensor y = Tensor::empty(x.shape().with(axis, end - begin), x.value().dtype());
  kernels().copy({y.shape(), from_index(x.value(), axis, begin), contiguous(y)});
  return apply_op({"slice", {x}, SliceAttributes{axis, begin, end}}, y, [=](const Gradients& g) {
    const Tensor dx = zeroed(g.input(0)).tensor;
    kernels().copy({g.output().shape(), contiguous(g.output()), from_index(dx, axis, begin), true});
  });
}

Var concat(const std::vector<Var>& parts, int axis) {
  check(!parts.empty(), "concat: needs at least one part");
  const Shape& first = parts.front().shape();
  axis = first.index_of(axis);
  std::vector<int64_t> begins = {0};
  for (const Var& part : parts) {
    check_present("concat", part);
    check(part.shape().rank() == first.rank() && part.shape().with(axis, 0) == first.with(axis, 0),
          "concat: {} and {} may differ only along axis {}", first, part.shape(), axis);
    check((part.value().dtype() == DType::kI32) == (parts.front().value().dtype() == DType::kI32),
          "concat: cannot join i32 with real numbers. Cast one of them first");
    begins.push_back(begins.back() + part.shape()[axis]);
  }
  const Tensor y = Tensor::empty(first.with(axis, begins.back()), parts.front().value().dtype());
  for (size_t i = 0; i < parts.size(); ++i) {
    kernels().copy(
        {parts[i].shape(), contiguous(parts[i].value()), from_index(y, axis, begins[i])});
  }
  return apply_op({"concat", parts, axis}, y, [=](const Gradients& g) {
    for (size_t i = 0; i + 1 < begins.size(); ++i) {
      if (const Destination dx = g.input(i)) {
        kernels().copy({dx.tensor.shape(), from_index(g.output(), axis, begins[i]),
                        contiguous(dx.tensor), dx.add});
      }
    }
  });
}

}  // namespace tapeformer
