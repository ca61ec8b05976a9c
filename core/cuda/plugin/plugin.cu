// The plug-in: our kernels, cuBLAS and the CUDA runtime, behind core/cuda/driver.h.

#include <memory>

#include "core/cuda/driver.h"
#include "core/cuda/plugin/products.cuh"

namespace tapeformer::cuda {
namespace {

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
    products_ = std::make_unique<Products>(stream_);
  }

  std::string description() const override {
    int driver = 0;
    succeed(cudaDriverGetVersion(&driver));
    return std::string(properties_.name) + " (sm_" +
           std::to_string(10 * properties_.major + properties_.minor) + "), CUDA driver " +
           std::to_string(driver) + ", cuBLAS " + std::to_string(products_->version());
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

  std::vector<float> run_timed(std::span<const Call> calls) override {
    use();
    std::vector<cudaEvent_t> events(calls.size() + 1);
    for (cudaEvent_t& event : events) succeed(cudaEventCreate(&event));
    succeed(cudaEventRecord(events[0], stream_));
    for (size_t i = 0; i < calls.size(); ++i) {
      run(calls.subspan(i, 1));
      succeed(cudaEventRecord(events[i + 1], stream_));
    }
    wait();
    std::vector<float> times(calls.size());
    for (size_t i = 0; i < calls.size(); ++i) {
      succeed(cudaEventElapsedTime(&times[i], events[i], events[i + 1]));
      times[i] *= 1000;
    }
    for (cudaEvent_t event : events) succeed(cudaEventDestroy(event));
    return times;
  }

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

  void enqueue(const Gemm& c) { products_->start(c); }

  int index_ = 0;
  cudaDeviceProp properties_{};
  cudaStream_t stream_ = nullptr;
  std::unique_ptr<Products> products_;
};

}  // namespace
}  // namespace tapeformer::cuda

extern "C" __attribute__((visibility("default"))) tapeformer::cuda::Driver*
tapeformer_open_driver_2(int local_rank) {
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
