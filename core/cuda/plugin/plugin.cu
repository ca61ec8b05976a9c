// The plug-in: our kernels, cuBLAS and the CUDA runtime, behind core/cuda/driver.h.

#include <cublas_v2.h>

#include <memory>

#include "core/cuda/driver.h"
#include "core/cuda/plugin/launches.cuh"

namespace tapeformer::cuda {
namespace {

void succeed_in_cublas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuBLAS: ") + cublasGetStatusString(status));
}

int narrowed(int64_t size) {
  if (size > INT32_MAX) throw std::runtime_error("a matrix is too large for cuBLAS");
  return static_cast<int>(size);
}

class Gpu : public Driver {
 public:
  explicit Gpu(int local_rank) {
    int count = 0;
    succeed(cudaGetDeviceCount(&count));
    index_ = local_rank % count;
    succeed(cudaGetDeviceProperties(&properties_, index_));
    if (properties_.major < 8)
      throw std::runtime_error(std::string(properties_.name) + " is older than sm_80 (Ampere)");
    use();
    succeed(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    succeed_in_cublas(cublasCreate(&cublas_));
    // In this order, since setting the stream resets the workspace. With none, each graph gets its
    // own.
    constexpr size_t kWorkspace = 32 << 20;
    void* workspace = nullptr;
    succeed(cudaMalloc(&workspace, kWorkspace));
    succeed_in_cublas(cublasSetStream(cublas_, stream_));
    succeed_in_cublas(cublasSetWorkspace(cublas_, workspace, kWorkspace));
    succeed_in_cublas(cublasSetMathMode(cublas_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }

  std::string description() const override {
    int driver = 0, library = 0;
    succeed(cudaDriverGetVersion(&driver));
    succeed_in_cublas(cublasGetVersion(cublas_, &library));
    return std::string(properties_.name) + " (sm_" +
           std::to_string(10 * properties_.major + properties_.minor) + "), CUDA driver " +
           std::to_string(driver) + ", cuBLAS " + std::to_string(library);
  }

  int64_t memory_bytes() const override { return static_cast<int64_t>(properties_.totalGlobalMem); }

  std::byte* allocate(size_t bytes) override {
    use();
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();  // or the next launch would report it
      return nullptr;
    }
    succeed(status);
    return static_cast<std::byte*>(memory);
  }

  void release(std::byte* memory) override { succeed(cudaFree(memory)); }

  std::byte* allocate_pinned(size_t bytes) override {
    void* memory = nullptr;
    succeed(cudaMallocHost(&memory, bytes));
    return static_cast<std::byte*>(memory);
  }

  void run(std::span<const Call> calls) override {
    use();
    for (const Call& call : calls) std::visit([this](const auto& each) { enqueue(each); }, call);
  }

  std::function<void()> record(std::span<const Call> calls) override {
    use();
    cudaGraph_t graph = nullptr;
    succeed(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal));
    try {
      run(calls);
    } catch (const std::exception&) {
      cudaStreamEndCapture(stream_, &graph);
      throw;
    }
    succeed(cudaStreamEndCapture(stream_, &graph));
    cudaGraphExec_t runnable = nullptr;
    succeed(cudaGraphInstantiate(&runnable, graph, 0));
    succeed(cudaGraphDestroy(graph));
    return [this, owner = std::shared_ptr<CUgraphExec_st>(runnable, cudaGraphExecDestroy)] {
      use();
      succeed(cudaGraphLaunch(owner.get(), stream_));
    };
  }

  void wait() override { succeed(cudaStreamSynchronize(stream_)); }

  void upload(std::byte* device, const std::byte* host, size_t bytes) override {
    copy(device, host, bytes, cudaMemcpyHostToDevice);
  }
  void download(std::byte* host, const std::byte* device, size_t bytes) override {
    copy(host, device, bytes, cudaMemcpyDeviceToHost);
  }

 private:
  // Each thread has a current device of its own.
  void use() const { succeed(cudaSetDevice(index_)); }

  void copy(std::byte* to, const std::byte* from, size_t bytes, cudaMemcpyKind direction) {
    use();
    succeed(cudaMemcpyAsync(to, from, bytes, direction, stream_));
    wait();
  }

  template <typename Kernel>
  void enqueue(const Kernel& call) {
    start(call, stream_);
  }

  void enqueue(const Fill& c) {
    succeed(c.from == nullptr
                ? cudaMemsetAsync(c.to, 0, c.bytes, stream_)
                : cudaMemcpyAsync(c.to, c.from, c.bytes, cudaMemcpyHostToDevice, stream_));
  }

  // cuBLAS is column-major, so it is asked for out' = b' a'.
  void enqueue(const Gemm& c) {
    const float one = 1, kept = c.out.add ? 1 : 0;
    const auto type = [](const Array& array) { return array.bf16 ? CUDA_R_16BF : CUDA_R_32F; };
    const int m = narrowed(c.m), n = narrowed(c.n), k = narrowed(c.k);
    succeed_in_cublas(cublasGemmStridedBatchedEx(
        cublas_, c.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
        c.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, n, m, k, &one, c.b.data, type(c.b),
        c.transpose_b ? k : n, c.k * c.n, c.a.data, type(c.a), c.transpose_a ? m : k, c.m * c.k,
        &kept, c.out.data, type(c.out), n, c.m * c.n, narrowed(c.batch), CUBLAS_COMPUTE_32F,
        CUBLAS_GEMM_DEFAULT));
  }

  int index_ = 0;
  cudaDeviceProp properties_{};
  cudaStream_t stream_ = nullptr;
  cublasHandle_t cublas_ = nullptr;
};

}  // namespace
}  // namespace tapeformer::cuda

extern "C" __attribute__((visibility("default"))) tapeformer::cuda::Driver*
tapeformer_open_driver_1(int local_rank) {
  return new tapeformer::cuda::Gpu(local_rank);
}

extern "C" __attribute__((visibility("default"))) void tapeformer_list_cards(
    std::vector<std::string>& uuids) {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) return;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    tapeformer::cuda::succeed(cudaGetDeviceProperties(&properties, index));
    uuids.emplace_back(properties.uuid.bytes, sizeof properties.uuid.bytes);
  }
}
