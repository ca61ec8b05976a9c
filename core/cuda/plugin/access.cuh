// Reading and writing arrays, and sums over a team of threads.
#pragma once

#include <cmath>

#include "core/cuda/plugin/device.cuh"

namespace tapeformer::cuda {

constexpr int kWarp = 32;

template <typename T>
__host__ __device__ T smaller(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
__host__ __device__ T larger(T a, T b) {
  return a < b ? b : a;
}
__host__ __device__ inline int64_t pieces_of(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

__device__ inline bool has(const Array& array) { return array.data != nullptr; }

// For an array of a known type.
template <typename T = float>
__device__ T& element(const Array& array, int64_t i) {
  check_access(array, i * sizeof(T), sizeof(T));
  return reinterpret_cast<T*>(array.data)[i];
}

// Rounded to nearest even.
__device__ inline uint32_t bf16_bits(float x) {
  const uint32_t bits = __float_as_uint(x);
  return (bits & 0x7FFFFFFFU) > 0x7F800000U ? 0x7FC0U : (bits + 0x7FFFU + (bits >> 16 & 1)) >> 16;
}

__device__ inline float load(const Array& array, int64_t i) {
  return array.bf16 ? __uint_as_float(uint32_t{element<uint16_t>(array, i)} << 16)
                    : element(array, i);
}

__device__ inline float load_or(const Array& array, int64_t i, float absent) {
  return has(array) ? load(array, i) : absent;
}

// It does nothing to an absent array.
__device__ inline void store(const Array& array, int64_t i, float value) {
  if (!has(array)) return;
  if (array.add) value += load(array, i);
  if (array.bf16) {
    element<uint16_t>(array, i) = static_cast<uint16_t>(bf16_bits(value));
  } else {
    element(array, i) = value;
  }
}

// One warp, or a whole block. Every member must make the same calls, and gets the same results.
template <int kSize>
struct Team {
  static constexpr int kThreads = kSize;
  __device__ static int member() { return static_cast<int>(threadIdx.x) % kSize; }

  __device__ static float sum(float x) {
    return reduce(x, [](float a, float b) { return a + b; });
  }
  __device__ static float largest(float x) {
    return reduce(x, [](float a, float b) { return fmaxf(a, b); });
  }

 private:
  template <typename Join>
  __device__ static float reduce(float x, Join join) {
    for (int mask = kWarp / 2; mask > 0; mask /= 2) x = join(x, from_other_lane(x, mask));
    if constexpr (kSize > kWarp) {
      auto* by_warp = shared_memory<float>();
      if (member() % kWarp == 0) by_warp[member() / kWarp] = x;
      __syncthreads();
      x = by_warp[0];
      for (int warp = 1; warp < kSize / kWarp; ++warp) x = join(x, by_warp[warp]);
      __syncthreads();
    }
    return x;
  }
};

}  // namespace tapeformer::cuda
