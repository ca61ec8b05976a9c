#pragma once

// What the op files share.

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "core/kernels.h"
#include "core/tensor_internals.h"

namespace tapeformer {

inline void check_real(std::string_view op, const Var& x) {
  check(x && x.value().dtype() != DType::kI32, "{}: needs an f32 or bf16 input", op);
}

// For an op that takes i32 too.
inline void check_present(std::string_view op, const Var& x) {
  check(static_cast<bool>(x), "{}: an input is missing", op);
}

inline void check_ids(std::string_view op, std::string_view role, const Tensor& ids) {
  check(ids && ids.dtype() == DType::kI32, "{}: the {} must be an i32 tensor", op, role);
}

// A gain or a bias: absent, or f32 [size].
inline void check_vector(std::string_view op, std::string_view role, const Var& x, int64_t size) {
  check(!x || (x.shape() == Shape{size} && x.value().dtype() == DType::kF32),
        "{}: the {} must be f32 [{}], not {} {}", op, role, size, name_of(x.value().dtype()),
        x.shape());
}

void check_heads(std::string_view op, const Heads& heads);
void check_mask(const AttentionMask& mask, int64_t batch);
void check_cap(float cap);

inline Tensor empty_like(const Tensor& x) { return Tensor::empty(x.shape(), x.dtype()); }

// `tensor` itself if nothing else holds it and it has the right form, since memory that was just
// read is cheaper to write than new memory. Otherwise a new tensor.
inline Tensor reuse_or_allocate(const Tensor& tensor, const Shape& shape, DType dtype) {
  const bool fits = tensor && tensor.shape() == shape && tensor.dtype() == dtype;
  return fits && !TensorInternals::is_shared(tensor) ? tensor : Tensor::empty(shape, dtype);
}

// For an op that writes only part of a gradient: the rest must not be left unwritten.
inline Destination zeroed(const Destination& out) {
  if (out && !out.add) kernels().zero(out.tensor);
  return {out.tensor, true};
}

inline kernel::Strided contiguous(const Tensor& tensor, int64_t offset = 0) {
  kernel::Strided view{tensor, {}, offset};
  int64_t step = 1;
  for (int axis = tensor.shape().rank() - 1; axis >= 0; step *= tensor.shape()[axis--]) {
    view.strides[axis] = step;
  }
  return view;
}

// A sum over the axes [first, end) of x.
inline kernel::Sum sum_over(const Tensor& x, int first, int end) {
  kernel::Sum call{.x = x, .count = 1};
  for (int axis = 0; axis < x.shape().rank(); ++axis) {
    if (axis < first) call.outer *= x.shape()[axis];
    if (axis >= first && axis < end) call.count *= x.shape()[axis];
    if (axis >= end) call.inner *= x.shape()[axis];
  }
  return call;
}

// The shape that both broadcast to, as in NumPy.
Shape broadcast_shape(std::string_view op, const Shape& a, const Shape& b);
// A view with `rank` axes, which repeats the tensor along those that it lacks or has at a size
// of 1.
kernel::Strided broadcast(const Tensor& tensor, int rank);
// An input of `shape` that was repeated along an axis gets the sum of the gradient along it.
Tensor sum_to(Tensor gradient, const Shape& shape);

inline Var scalar(float value) { return Var(Tensor::full({}, value)); }

// The attributes that a Recorder gets with an op, where they are more than one public value.
struct CacheAttributes {
  std::string_view name;
  int64_t length;              // of all that is stored
  bool hides_padding = false;  // by storing zeros in its place
};
struct EmbeddingAttributes {
  Tensor ids;
  float scale;
};
struct GatherAttributes {
  Tensor indices;
  int axis;
};
struct QueryKeyNormAttributes {
  Heads heads;
  NormOptions options;
};
struct SliceAttributes {
  int axis;
  int64_t begin, end;
};

}  // namespace tapeformer
