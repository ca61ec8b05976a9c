// Stands in for the calls of the CUDA runtime that the plug-in makes.

#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "tests/cuda/emulator/emulator.h"

#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region

namespace emulator {

char* const arena = static_cast<char*>(
    mmap(nullptr, kArenaBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

namespace {

using Work = std::vector<std::function<void()>>;

struct Graph {
  Work work;
  size_t frees_before;
};

Work queued;
Graph* captured = nullptr;
size_t arena_used = 0, bytes_lent = 0, frees = 0;
std::map<void*, size_t> lent;
std::multimap<size_t, char*> freed;  // by capacity

// A gap follows each block.
size_t capacity_for(size_t bytes) { return (bytes + 511) / 256 * 256; }

// What other programs leave of the device's memory.
size_t free_bytes() {
  const char* mebibytes = std::getenv("TAPEFORMER_EMULATOR_FREE_MIB");
  return mebibytes != nullptr ? std::strtoull(mebibytes, nullptr, 10) << 20 : kArenaBytes;
}

// The digits of the two cards, or of those that CUDA_VISIBLE_DEVICES names.
std::string visible_cards() {
  const char* named = std::getenv("CUDA_VISIBLE_DEVICES");
  std::string cards = named != nullptr ? named : "01";
  std::erase(cards, ',');
  return cards.substr(0, cards.find_first_not_of("01"));
}

}  // namespace

void fault(const char* problem) {
  std::fprintf(stderr, "emulator: %s\n", problem);
  std::abort();
}

void submit(std::function<void()> work) {
  (captured != nullptr ? captured->work : queued).push_back(std::move(work));
}

// The loop is volatile so that it does not become a memset, which sanitizers watch.
void spoil(char* memory, size_t bytes, size_t capacity) {
  if (&__asan_poison_memory_region != nullptr) {
    __asan_poison_memory_region(memory, capacity);
    __asan_unpoison_memory_region(memory, bytes);
  }
  for (size_t i = 0; i < (bytes + 7) / 8; ++i)
    reinterpret_cast<volatile uint64_t*>(memory)[i] = ~uint64_t{0};
}

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

const char* cudaGetErrorString(cudaError_t status) {
  if (status == cudaErrorNoDevice) return "no CUDA-capable device is detected";
  return status == cudaErrorMemoryAllocation ? "out of memory"
                                             : "operation not permitted when stream is capturing";
}
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaSetDevice(int /*device*/) { return cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* /*stream*/, unsigned /*flags*/) {
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(visible_cards().size());
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const char card = properties->uuid.bytes[0] = visible_cards().at(device);
  std::snprintf(properties->name, sizeof properties->name, "emulated GPU %c", card);
  properties->major = 8;
  properties->totalGlobalMem = kArenaBytes;
  return cudaSuccess;
}

// A freed address comes back as soon as it can, as on a real card.
cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (captured != nullptr) return cudaErrorStreamCaptureUnsupported;
  const size_t capacity = capacity_for(bytes);
  if (bytes_lent + bytes > free_bytes() || arena_used + capacity > kArenaBytes)
    return cudaErrorMemoryAllocation;
  const auto old = freed.extract(capacity);
  char* const memory =
      old ? old.mapped() : arena + std::exchange(arena_used, arena_used + capacity);
  bytes_lent += lent[*pointer = memory] = bytes;
  // Each page that has been touched slows every wait, and nothing here uses cuBLAS's workspace.
  constexpr size_t kWorkspace = 32 << 20;
  if (bytes != kWorkspace) submit([=] { spoil(memory, bytes, capacity); });
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  if (!lent.contains(memory)) fault("cudaFree was given memory that is not lent");
  const size_t bytes = lent.extract(memory).mapped();
  bytes_lent -= bytes;
  freed.emplace(capacity_for(bytes), static_cast<char*>(memory));
  ++frees;
  submit([=] { spoil(static_cast<char*>(memory), bytes, bytes); });
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  *pointer = std::malloc(bytes);
  return cudaSuccess;
}

// Host memory is read and written at the last moment, as pinned memory may be.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t /*stream*/) {
  if (on_device(to) != (kind == cudaMemcpyHostToDevice) ||
      on_device(from) != (kind == cudaMemcpyDeviceToHost))
    fault("a copy has the wrong direction");
  submit([=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t /*stream*/) {
  if (!on_device(memory)) fault("cudaMemsetAsync was given host memory");
  submit([=] { std::memset(memory, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) {
  if (captured != nullptr) return cudaErrorStreamCaptureUnsupported;
  mprotect(arena, arena_used, PROT_READ | PROT_WRITE);
  for (const auto& work : std::exchange(queued, {})) work();
  mprotect(arena, arena_used, PROT_NONE);
  return cudaSuccess;
}

// A graph is its list of work, with the arguments that each piece was captured with.
cudaError_t cudaStreamBeginCapture(cudaStream_t /*stream*/, cudaStreamCaptureMode /*mode*/) {
  captured = new Graph{{}, frees};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t /*stream*/, cudaGraph_t* graph) {
  *graph = reinterpret_cast<cudaGraph_t>(std::exchange(captured, nullptr));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *runnable = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t /*stream*/) {
  const Graph& own = *reinterpret_cast<Graph*>(graph);
  if (own.frees_before != frees) fault("memory was freed after this graph was recorded");
  for (const auto& work : own.work) submit(work);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete reinterpret_cast<Graph*>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(graph));
}

// An event is the time at which the stream reached it.
using EventTime = std::chrono::steady_clock::time_point;

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = reinterpret_cast<cudaEvent_t>(new EventTime);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t /*stream*/) {
  submit([=] { *reinterpret_cast<EventTime*>(event) = std::chrono::steady_clock::now(); });
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto elapsed = *reinterpret_cast<EventTime*>(end) - *reinterpret_cast<EventTime*>(start);
  *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<EventTime*>(event);
  return cudaSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
