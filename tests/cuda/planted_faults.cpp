// Small kernels with one fault each, named by the argument, to show that the emulator catches them.
// With "none", all are right and it prints "all is well".

#include <cstdio>
#include <string_view>
#include <vector>

#include "core/cuda/plugin/access.cuh"

namespace tapeformer::cuda {
namespace {

constexpr int kCount = 64;

struct Planted {
  Array x;
  bool faulty;
};

// Each thread takes the value of its opposite, in the other warp.
__global__ void reverse(const Planted c) {
  shared_memory<float>()[threadIdx.x] = static_cast<float>(threadIdx.x);
  if (!c.faulty) __syncthreads();
  element(c.x, threadIdx.x) = shared_memory<float>()[kCount - 1 - threadIdx.x];
}

__global__ void count_blocks(const Planted c) {
  if (threadIdx.x == 0) element(c.x, c.faulty ? 0 : blockIdx.x) += 1;
}

__global__ void shift(const Planted c) { element(c.x, threadIdx.x + (c.faulty ? 1 : 0)) = 0; }

__global__ void shift_unchecked(const Planted c) {
  reinterpret_cast<float*>(c.x.data)[threadIdx.x + (c.faulty ? 1 : 0)] = 0;
}

__global__ void diverge(const Planted c) {
  if (!c.faulty || threadIdx.x < kWarp) __syncthreads();
}

// Each thread fetches its own element, and writes it back.
__global__ void round_trip(const Planted c) {
  float* own = shared_memory<float>() + threadIdx.x;
  start_copy(own, &element(c.x, threadIdx.x), true);
  if (!c.faulty) wait_for_copies();
  const float value = *own;
  wait_for_copies();
  element(c.x, threadIdx.x) = value;
}

void launch_a_graph(bool after_freeing) {
  void* memory = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  succeed(cudaMalloc(&memory, sizeof(float)));
  succeed(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeThreadLocal));
  succeed(cudaMemsetAsync(memory, 0, sizeof(float), nullptr));
  succeed(cudaStreamEndCapture(nullptr, &graph));
  succeed(cudaGraphInstantiate(&runnable, graph, 0));
  if (after_freeing) succeed(cudaFree(memory));
  succeed(cudaGraphLaunch(runnable, nullptr));
  succeed(cudaGraphDestroy(graph));
  succeed(cudaGraphExecDestroy(runnable));
}

int run(std::string_view fault) {
  void* memory = nullptr;
  succeed(cudaMalloc(&memory, kCount * sizeof(float)));
  const Array x{static_cast<std::byte*>(memory), kCount * sizeof(float)};
  launch(diverge, {1, kCount}, nullptr, {x, fault == "divergence"});
  launch(shift, {1, kCount}, nullptr, {x, fault == "overrun"});
  launch(shift_unchecked, {1, kCount}, nullptr, {x, fault == "unchecked_overrun"});
  launch(count_blocks, {2, kCount}, nullptr, {x, fault == "race"});
  launch(reverse, {1, kCount, kCount * sizeof(float)}, nullptr, {x, fault == "missing_barrier"});
  launch(round_trip, {1, kCount, kCount * sizeof(float)}, nullptr, {x, fault == "early_read"});
  launch_a_graph(fault == "stale_graph");
  std::vector<float> values(kCount);
  succeed(cudaMemcpyAsync(values.data(), memory, x.bytes, cudaMemcpyDeviceToHost, nullptr));
  succeed(cudaStreamSynchronize(nullptr));
  if (fault == "host_read") values[0] = *static_cast<volatile float*>(memory);
  const bool right = values.front() == kCount - 1 && values.back() == 0;
  std::puts(right ? "all is well" : "the values are wrong");
  return right ? 0 : 1;
}

}  // namespace
}  // namespace tapeformer::cuda

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  return tapeformer::cuda::run(argc > 1 ? argv[1] : "none");
}
