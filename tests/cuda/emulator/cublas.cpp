// Stands in for cuBLAS: column-major, and with its rules for arguments.

#include <cublas_v2.h>

#include <algorithm>
#include <vector>

#include "tests/cuda/emulator/emulator.h"

namespace {

// One matrix of a batch.
struct Stored {
  const void* data;
  cudaDataType type;
  int64_t first, leading;
  bool transposed;

  int64_t place(int64_t row, int64_t column) const {
    return first + (transposed ? column + row * leading : row + column * leading);
  }
  float at(int64_t row, int64_t column) const {
    return type == CUDA_R_32F
               ? static_cast<const float*>(data)[place(row, column)]
               : static_cast<float>(static_cast<const __nv_bfloat16*>(data)[place(row, column)]);
  }
};

void multiply_stored(const Stored& a, const Stored& b, const Stored& c, int m, int n, int k,
                     float alpha, float beta) {
  std::vector<float> left(static_cast<size_t>(m) * k), sums(m);
  for (int64_t i = 0; i < std::ssize(left); ++i) left[i] = a.at(i % m, i / m);
  for (int column = 0; column < n; ++column) {
    std::ranges::fill(sums, 0);
    for (int64_t term = 0; term < k; ++term) {
      const float factor = b.at(term, column);
      for (int row = 0; row < m; ++row) sums[row] += left[term * m + row] * factor;
    }
    for (int row = 0; row < m; ++row) {
      const float value = alpha * sums[row] + (beta != 0 ? beta * c.at(row, column) : 0);
      void* out = const_cast<void*>(c.data);
      if (c.type == CUDA_R_32F) {
        static_cast<float*>(out)[c.place(row, column)] = value;
      } else {
        static_cast<__nv_bfloat16*>(out)[c.place(row, column)] = value;
      }
    }
  }
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cublasStatus_t cublasCreate(cublasHandle_t* /*handle*/) { return CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetStream(cublasHandle_t /*handle*/, cudaStream_t /*stream*/) {
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetWorkspace(cublasHandle_t /*handle*/, void* /*memory*/, size_t /*bytes*/) {
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetMathMode(cublasHandle_t /*handle*/, cublasMath_t /*mode*/) {
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "the types are not supported"
                                               : "an argument is invalid";
}

cublasStatus_t cublasGetVersion(cublasHandle_t /*handle*/, int* version) {
  *version = CUBLAS_VERSION;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t /*handle*/, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType a_type, int lda, long long a_stride,
    const void* b, cudaDataType b_type, int ldb, long long b_stride, const void* beta, void* c,
    cudaDataType c_type, int ldc, long long c_stride, int batch, cublasComputeType_t /*compute*/,
    cublasGemmAlgo_t /*algorithm*/) {
  const bool flip_a = op_a != CUBLAS_OP_N, flip_b = op_b != CUBLAS_OP_N;
  if (lda < std::max(1, flip_a ? k : m) || ldb < std::max(1, flip_b ? n : k) ||
      ldc < std::max(1, m))
    return CUBLAS_STATUS_INVALID_VALUE;
  if (a_type != b_type || (a_type == CUDA_R_32F && c_type != CUDA_R_32F))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  if (!emulator::on_device(a) || !emulator::on_device(b) || !emulator::on_device(c))
    emulator::fault("cuBLAS was given host memory");
  emulator::submit(
      [=, scale = *static_cast<const float*>(alpha), kept = *static_cast<const float*>(beta)] {
        for (int i = 0; i < batch; ++i) {
          multiply_stored({a, a_type, i * a_stride, lda, flip_a},
                          {b, b_type, i * b_stride, ldb, flip_b},
                          {c, c_type, i * c_stride, ldc, false}, m, n, k, scale, kept);
        }
      });
  return CUBLAS_STATUS_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
