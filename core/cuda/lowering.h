#pragma once

// What the files share that turn the kernels of core/kernels.h into calls for the GPU.

#include <optional>

#include "core/cuda/backend.h"
#include "core/tensor_internals.h"

namespace tapeformer::cuda {

// These kernels run only while their back end is the one in use.
inline GpuBackend& gpu() { return static_cast<GpuBackend&>(backend()); }
inline void append(const Call& call) { gpu().append(call); }

inline int64_t divided_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
inline int64_t packs_of(int64_t elements) { return divided_up(elements, kPack); }

inline Array array_of(const Tensor& tensor, bool writing, bool add) {
  if (!tensor) return {};
  TensorInternals::check_device(tensor);
  const Array array{static_cast<std::byte*>(TensorInternals::address(tensor, writing)),
                    tensor.elements() * size_of(tensor.dtype()), tensor.dtype() == DType::kBF16,
                    add};
  gpu().finish_sums_in(array);
  return array;
}

inline Array on_gpu(const Tensor& tensor, bool add = false) { return array_of(tensor, true, add); }
inline Array on_gpu(const Destination& out) { return on_gpu(out.tensor, out.add); }
// For ids and lengths, which the host can then read again without waiting.
inline Array to_read(const Tensor& tensor) { return array_of(tensor, false, false); }

// ---- products.cpp

// A tensor's rows where they lie now, padded or not.
struct Matrix {
  Array array;
  int64_t stride = 0;
};
Matrix matrix_of(const Tensor& tensor);
// With `pad`, it gets padded rows if it can.
Matrix matrix_of(const Destination& out, bool pad);

void multiply(const kernel::Matmul& c);
void linear_backward(const kernel::LinearGradients& gradients);

// ---- sums.cpp

// With `least`, it gives the root of the sum of squares, or that if it is more.
void sum_in_passes(kernel::Sum c, std::optional<float> least = {});

// One pass can add up this many rows.
constexpr int64_t kRowsOfShares = 1024;

// The gradient of a vector. A kernel writes its sums over groups of rows to `shares`.
struct ColumnSums {
  ColumnSums(int64_t groups, const Destination& out);
  void finish() const;

  Destination out;
  Tensor shares;
};

// ---- embedding.cpp

void look_up(const kernel::Embedding& c, const Tensor& table, const Tensor& y);
void embedding_backward(const kernel::Embedding& c, const Tensor& dy, const Destination& dtable);

// ---- attention.cpp

void rotate(const kernel::Rope& c);
void attention_forward(const kernel::Attention& c, const kernel::AttentionDetail& detail);
void attention_backward(const kernel::Attention& c, const kernel::AttentionGradients& g);

}  // namespace tapeformer::cuda
