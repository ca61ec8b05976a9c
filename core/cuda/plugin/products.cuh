// Matrix products, by cuBLAS. It is column-major, so it is asked for out' = b' a'.
#pragma once

#include <cublasLt.h>
#include <cublas_v2.h>

#include <string>

#include "core/cuda/plugin/launches.cuh"

namespace tapeformer::cuda {

class Products {
 public:
  // The stream goes first, since setting it resets the workspace. With none, each graph gets its
  // own.
  explicit Products(cudaStream_t stream) : stream_(stream) {
    succeed(cudaMalloc(&workspace_, kWorkspace));
    expect(cublasCreate(&cublas_));
    expect(cublasSetStream(cublas_, stream_));
    expect(cublasSetWorkspace(cublas_, workspace_, kWorkspace));
    expect(cublasSetMathMode(cublas_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
    expect(cublasLtCreate(&lt_));
  }

  int version() const {
    int number = 0;
    expect(cublasGetVersion(cublas_, &number));
    return number;
  }

  void start(Gemm c) const {
    if (c.bias.data != nullptr) {
      if (start_with_bias(c)) return;
      cuda::start(copy_of_bias(c), stream_);
      c.out.add = true;
    }
    const float one = 1, kept = c.out.add ? 1 : 0;
    expect(cublasGemmStridedBatchedEx(cublas_, operation(c.transpose_b), operation(c.transpose_a),
                                      narrowed(c.n), narrowed(c.m), narrowed(c.k), &one, c.b.data,
                                      type_of(c.b), narrowed(c.b_stride), c.k * c.n, c.a.data,
                                      type_of(c.a), narrowed(c.a_stride), c.m * c.k, &kept,
                                      c.out.data, type_of(c.out), narrowed(c.out_stride), c.m * c.n,
                                      narrowed(c.batch), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }

 private:
  static constexpr uint64_t kWorkspace = 32 << 20;
  static constexpr uint32_t kAlignment = 16;

  static void expect(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS)
      throw std::runtime_error(std::string("cuBLAS: ") + cublasGetStatusString(status));
  }
  static int narrowed(int64_t size) {
    if (size > INT32_MAX) throw std::runtime_error("a matrix is too large for cuBLAS");
    return static_cast<int>(size);
  }
  static cudaDataType type_of(const Array& array) { return array.bf16 ? CUDA_R_16BF : CUDA_R_32F; }
  static cublasOperation_t operation(bool transposed) {
    return transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  }

  static Strided copy_of_bias(const Gemm& c) {
    return {.count = c.batch * c.m * pieces_of(c.n, kPack),
            .op = Strided::kCopy,
            .a = {c.bias, 0, {0, 0, 0, 0, 0, 1}},
            .b = {},
            .out = {c.out, 0, {0, 0, 0, 0, c.out_stride, 1}},
            .sizes = {1, 1, 1, 1, c.batch * c.m, c.n}};
  }

  // `rows` and `columns` are those of the matrix as it is multiplied.
  static cublasLtMatrixLayoutOpaque_t layout_of(const Array& array, int64_t rows, int64_t columns,
                                                int64_t stride, bool transposed) {
    cublasLtMatrixLayoutOpaque_t layout{};
    expect(cublasLtMatrixLayoutInit(&layout, type_of(array), transposed ? rows : columns,
                                    transposed ? columns : rows, stride));
    return layout;
  }

  // cuBLASLt adds a bias as it writes the product. False if the shape does not suit it.
  bool start_with_bias(const Gemm& c) const {
    for (const Array& array : {c.a, c.b, c.bias, c.out}) {
      if (reinterpret_cast<uintptr_t>(array.data) % kAlignment != 0) return false;
    }
    if (c.batch > 1 || c.m == 1 ||
        (c.n | c.k | c.a_stride | c.b_stride | c.out_stride) % kPack != 0)
      return false;
    cublasLtMatmulDescOpaque_t product{};
    expect(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    const auto describe = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
      expect(cublasLtMatmulDescSetAttribute(&product, attribute, &value, sizeof(value)));
    };
    describe(CUBLASLT_MATMUL_DESC_TRANSA, operation(c.transpose_b));
    describe(CUBLASLT_MATMUL_DESC_TRANSB, operation(c.transpose_a));
    describe(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, static_cast<const void*>(c.bias.data));

    cublasLtMatmulPreferenceOpaque_t wishes{};
    expect(cublasLtMatmulPreferenceInit(&wishes));
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      expect(cublasLtMatmulPreferenceSetAttribute(&wishes, attribute, &value, sizeof(value)));
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspace);
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto matrix :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
      wish(matrix, kAlignment);

    auto a = layout_of(c.a, c.m, c.k, c.a_stride, c.transpose_a);
    auto b = layout_of(c.b, c.k, c.n, c.b_stride, c.transpose_b);
    auto out = layout_of(c.out, c.m, c.n, c.out_stride, false);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t search = cublasLtMatmulAlgoGetHeuristic(lt_, &product, &b, &a, &out, &out,
                                                                 &wishes, 1, &best, &found);
    if (search != CUBLAS_STATUS_SUCCESS || found == 0) return false;
    const float one = 1, kept = c.out.add ? 1 : 0;
    expect(cublasLtMatmul(lt_, &product, &one, c.b.data, &b, c.a.data, &a, &kept, c.out.data, &out,
                          c.out.data, &out, &best.algo, workspace_, kWorkspace, stream_));
    return true;
  }

  cudaStream_t stream_;
  void* workspace_ = nullptr;
  cublasHandle_t cublas_ = nullptr;
  cublasLtHandle_t lt_ = nullptr;
};

}  // namespace tapeformer::cuda
