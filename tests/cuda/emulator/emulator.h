// A GPU for tests. g++ compiles the plug-in's own source, each CUDA thread becomes a fiber, and the
// CUDA runtime and cuBLAS are replaced at link time. docs/gpu.md says what it catches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace emulator {

// Prints the problem and aborts.
[[noreturn]] void fault(const char* problem);

// ---- runtime.cpp

// Device memory is one reservation, which the host can touch only while the stream runs.
constexpr size_t kArenaBytes = size_t{8} << 30;
extern char* const arena;
inline bool on_device(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(arena) < kArenaBytes;
}

// Adds work to the stream, or to the graph that is being captured. None runs until the host waits.
void submit(std::function<void()> work);

// Fills `bytes` with ones, which are NaN in f32 and bf16. Under ASan the rest is out of bounds.
void spoil(char* memory, size_t bytes, size_t capacity);

// ---- threads.cpp

void launch(int64_t blocks, unsigned threads, size_t shared_bytes, std::function<void()> kernel);
void barrier(int line);
void* shared_memory(size_t least_bytes);
void check_shared(const void* place, size_t alignment);

// The copies that the running thread has started, and not yet waited for.
struct Copy {
  uint32_t* to = nullptr;          // null once there are no more
  const uint32_t* from = nullptr;  // null for zeros
  size_t words = 0;
};
void begin_copy(const Copy& copy);
Copy take_copy();

// A lane's registers in an operation of its whole warp.
struct Lane {
  float value;
  int mask;
  uint32_t words[4], b[2];
  float* c;
};
enum class WarpOp { kShuffle, kMultiply, kSpread, kSpreadTransposed };
// Returns when all 32 lanes have come from this line, and the operation has been done.
void meet(WarpOp op, int line, Lane& own);

// ---- warp_ops.cpp

void carry_out(WarpOp op, Lane* const (&lanes)[32]);

}  // namespace emulator
