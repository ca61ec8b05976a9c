// CUDA's device side for a host compiler. core/cuda/plugin/device.cuh includes it in place of the
// PTX.
#pragma once

#include <bit>
#include <cmath>

#include "tests/cuda/emulator/emulator.h"

// NOLINTBEGIN: the names are CUDA's.
#undef __shared__  // NVIDIA's headers would make it private to each thread here
#undef __launch_bounds__
#define __launch_bounds__(threads)

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

inline void __syncthreads(int line = __builtin_LINE()) { emulator::barrier(line); }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
inline float __uint_as_float(uint32_t x) { return std::bit_cast<float>(x); }
// NOLINTEND

namespace tapeformer::cuda {

template <typename Arguments>
void launch(void (*kernel)(Arguments), const Grid& grid, cudaStream_t /*stream*/,
            const Arguments& arguments) {
  static_assert(std::is_trivially_copyable_v<Arguments> && sizeof(Arguments) <= 4096);
  emulator::launch(grid.blocks, grid.threads, grid.shared_bytes, [=] { kernel(arguments); });
}

inline void check_access(const Array& array, int64_t first, int64_t count) {
  if (first < 0 || first + count > array.bytes)
    emulator::fault("an access is past the end of its array");
  if (!emulator::on_device(array.data)) emulator::fault("a kernel was given host memory");
}

template <typename T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_memory(sizeof(T)));
}

inline float from_other_lane(float value, int mask, int line = __builtin_LINE()) {
  emulator::Lane own{.value = value, .mask = mask};
  emulator::meet(emulator::WarpOp::kShuffle, line, own);
  return own.value;
}

inline void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                               int line = __builtin_LINE()) {
  emulator::Lane own{.words = {a[0], a[1], a[2], a[3]}, .b = {b0, b1}, .c = c};
  emulator::meet(emulator::WarpOp::kMultiply, line, own);
}

inline void load_fragments(uint32_t (&to)[4], const uint16_t* row, bool transposed,
                           int line = __builtin_LINE()) {
  emulator::check_shared(row);
  const uint4 read = *reinterpret_cast<const uint4*>(row);
  emulator::Lane own{.words = {read.x, read.y, read.z, read.w}};
  emulator::meet(transposed ? emulator::WarpOp::kSpreadTransposed : emulator::WarpOp::kSpread, line,
                 own);
  for (int i = 0; i < 4; ++i) to[i] = own.words[i];
}

}  // namespace tapeformer::cuda
