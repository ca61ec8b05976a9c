// CUDA's device side for a host compiler. core/cuda/plugin/device.cuh includes it in place of the
// PTX.
#pragma once

#include <bit>
#include <cmath>

#include "tests/cuda/emulator/emulator.h"

// NOLINTBEGIN: the names are CUDA's.
#undef __shared__  // NVIDIA's headers would make it private to each thread here
#undef __launch_bounds__
#define __launch_bounds__(...)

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
  if (count <= 16 && (reinterpret_cast<uintptr_t>(array.data) + first) % count != 0)
    emulator::fault("an access is not aligned to its size");
  if (!emulator::on_device(array.data)) emulator::fault("a kernel was given host memory");
}

template <typename T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_memory(sizeof(T)));
}

inline uint32_t bf16_pair(float low, float high) {
  const auto rounded = [](float x) {
    const auto bits = std::bit_cast<uint32_t>(x);
    return std::isnan(x) ? 0x7FFFU : (bits + 0x7FFFU + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}

inline float quick_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

// The place holds NaN from now until the wait, since a GPU may write it at any time in between.
template <typename T>
void start_copy(T* to, const T* from, bool present) {
  emulator::check_shared(to, sizeof(T));
  if (reinterpret_cast<uintptr_t>(from) % sizeof(T) != 0)
    emulator::fault("cp.async needs an aligned source");
  for (size_t i = 0; i < sizeof(T) / 4; ++i) reinterpret_cast<uint32_t*>(to)[i] = ~0U;
  emulator::begin_copy({reinterpret_cast<uint32_t*>(to),
                        present ? reinterpret_cast<const uint32_t*>(from) : nullptr,
                        sizeof(T) / 4});
}

inline void wait_for_copies() {
  for (emulator::Copy copy; (copy = emulator::take_copy()).to != nullptr;) {
    for (size_t i = 0; i < copy.words; ++i) copy.to[i] = copy.from != nullptr ? copy.from[i] : 0;
  }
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
  emulator::check_shared(row, 16);
  const uint4 read = *reinterpret_cast<const uint4*>(row);
  emulator::Lane own{.words = {read.x, read.y, read.z, read.w}};
  emulator::meet(transposed ? emulator::WarpOp::kSpreadTransposed : emulator::WarpOp::kSpread, line,
                 own);
  for (int i = 0; i < 4; ++i) to[i] = own.words[i];
}

}  // namespace tapeformer::cuda
