// Stands in for cuBLAS and cuBLASLt: column-major, and with its rules for arguments.

#include <cublasLt.h>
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
                     float alpha, float beta, const void* bias = nullptr) {
  std::vector<float> left(static_cast<size_t>(m) * k), sums(m);
  for (int64_t i = 0; i < std::ssize(left); ++i) left[i] = a.at(i % m, i / m);
  for (int column = 0; column < n; ++column) {
    std::ranges::fill(sums, 0);
    for (int64_t term = 0; term < k; ++term) {
      const float factor = b.at(term, column);
      for (int row = 0; row < m; ++row) sums[row] += left[term * m + row] * factor;
    }
    for (int row = 0; row < m; ++row) {
      const float value = alpha * sums[row] + (beta != 0 ? beta * c.at(row, column) : 0) +
                          (bias != nullptr ? Stored{bias, c.type, 0, 0, false}.at(row, 0) : 0);
      void* out = const_cast<void*>(c.data);
      if (c.type == CUDA_R_32F) {
        static_cast<float*>(out)[c.place(row, column)] = value;
      } else {
        static_cast<__nv_bfloat16*>(out)[c.place(row, column)] = value;
      }
    }
  }
}

// What cuBLASLt's opaque structs hold here.
struct Layout {
  cudaDataType type;
  int rows, columns, leading;
};
struct Product {
  cublasOperation_t op_a = CUBLAS_OP_N, op_b = CUBLAS_OP_N;
  cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
};

template <typename T>
cublasStatus_t set_attribute(T& attribute, const void* value, size_t bytes) {
  if (bytes != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
  attribute = *static_cast<const T*>(value);
  return CUBLAS_STATUS_SUCCESS;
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

cublasStatus_t cublasLtCreate(cublasLtHandle_t* /*handle*/) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t /*bytes*/,
                                                 cudaDataType type, uint64_t rows, uint64_t columns,
                                                 int64_t leading) {
  new (layout)
      Layout{type, static_cast<int>(rows), static_cast<int>(columns), static_cast<int>(leading)};
  return leading < static_cast<int64_t>(rows) ? CUBLAS_STATUS_INVALID_VALUE : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t product, size_t /*bytes*/,
                                               cublasComputeType_t /*compute*/,
                                               cudaDataType /*scale*/) {
  new (product) Product;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t product,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  auto& own = *reinterpret_cast<Product*>(product);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) return set_attribute(own.op_a, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSB) return set_attribute(own.op_b, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE) return set_attribute(own.epilogue, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return set_attribute(own.bias, value, bytes);
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t /*wishes*/,
                                                     size_t /*bytes*/) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t /*wishes*/,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* /*value*/, size_t bytes) {
  return bytes == (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4)
             ? CUBLAS_STATUS_SUCCESS
             : CUBLAS_STATUS_INVALID_VALUE;
}

// It finds nothing for an output that is wider than its operands, so that tests meet that case too.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t /*product*/, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t /*b*/, cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t /*wishes*/, int /*wanted*/,
    cublasLtMatmulHeuristicResult_t* /*results*/, int* found) {
  *found = reinterpret_cast<Layout*>(a)->type == reinterpret_cast<Layout*>(d)->type ? 1 : 0;
  return *found > 0 ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t product,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t /*c_layout*/, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* /*algorithm*/, void* /*workspace*/,
                              size_t /*bytes*/, cudaStream_t /*stream*/) {
  const auto own = *reinterpret_cast<Product*>(product);
  const auto left = *reinterpret_cast<Layout*>(a_layout),
             right = *reinterpret_cast<Layout*>(b_layout),
             out = *reinterpret_cast<Layout*>(d_layout);
  const bool flip_a = own.op_a != CUBLAS_OP_N, flip_b = own.op_b != CUBLAS_OP_N;
  const int k = flip_a ? left.rows : left.columns;
  if (out.rows != (flip_a ? left.columns : left.rows) ||
      k != (flip_b ? right.columns : right.rows) ||
      out.columns != (flip_b ? right.rows : right.columns))
    return CUBLAS_STATUS_INVALID_VALUE;
  if (c != d || own.epilogue != CUBLASLT_EPILOGUE_BIAS) return CUBLAS_STATUS_NOT_SUPPORTED;
  for (const void* matrix : {a, b, c, own.bias}) {
    if (!emulator::on_device(matrix)) emulator::fault("cuBLAS was given host memory");
  }
  emulator::submit([=, scale = *static_cast<const float*>(alpha),
                    kept = *static_cast<const float*>(beta)] {
    multiply_stored({a, left.type, 0, left.leading, flip_a},
                    {b, right.type, 0, right.leading, flip_b}, {d, out.type, 0, out.leading, false},
                    out.rows, out.columns, k, scale, kept, own.bias);
  });
  return CUBLAS_STATUS_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
