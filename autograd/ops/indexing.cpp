// Ops that pick elements by index.

#include "autograd/ops/support.h"

namespace tapeformer {

Var gather(const Var& x, const Tensor& indices, int axis) {
  check_real("gather", x);
  check_ids("gather", "indices", indices);
  const Shape& shape = x.shape();
  axis = shape.index_of(axis);
  check(indices.shape().rank() == shape.rank() &&
            indices.shape().with(axis, 0) == shape.with(axis, 0),
        "gather: indices of {} for an input of {}. They may differ only along axis {}",
        indices.shape(), shape, axis);
  const kernel::Sum lines = sum_over(x.value(), axis, axis + 1);
  const kernel::Gather call{indices, lines.outer, lines.count, indices.shape()[axis], lines.inner};
  const Tensor y = Tensor::empty(indices.shape());
  kernels().gather(call, x.value().to(DType::kF32), y);
  return apply_op({"gather", {x}, GatherAttributes{indices, axis}}, y,
                  [call, shape](const Gradients& g) {
                    const Tensor dx = Tensor::zeros(shape);
                    kernels().gather_backward(call, g.output().to(DType::kF32), dx);
                    g.add(0, dx);
                  });
}

TopK top_k(const Var& x, int64_t k) {
  check_real("top_k", x);
  check(k >= 1 && k <= x.shape()[-1], "top_k: cannot choose {} of the last axis of {}", k,
        x.shape());
  const Tensor columns = Tensor::empty(x.shape().with(-1, k), DType::kI32);
  kernels().top_k(x.value().to(DType::kF32), columns);
  const Var indices = apply_op({"top_k", {Var(x.value())}, k}, columns, {});
  return {gather(x, columns), indices};
}

}  // namespace tapeformer
