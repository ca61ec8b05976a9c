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

// Several elements from i on, as one value. They must be aligned to its size.
template <typename T>
__device__ T& elements_from(const Array& array, int64_t i) {
  const int64_t byte = i * (array.bf16 ? 2 : 4);
  check_access(array, byte, sizeof(T));
  return *reinterpret_cast<T*>(array.data + byte);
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
    element<uint16_t>(array, i) = static_cast<uint16_t>(bf16_pair(value, 0));
  } else {
    element(array, i) = value;
  }
}

// The entry of a table that an index falls in, where each has the `first` index that is its own.
template <typename Entry>
__device__ Entry entry_of(const Array& table, int64_t index) {
  int low = 0;
  for (auto high = static_cast<int>(table.bytes / sizeof(Entry)); high - low > 1;) {
    const int middle = (low + high) / 2;
    (element<Entry>(table, middle).first <= index ? low : high) = middle;
  }
  return element<Entry>(table, low);
}

// Neighbouring threads: a power of two within a warp, or else a whole block. Every thread of a warp
// must make the same calls, and a team's members get the same results.
struct Team {
  int size;

  __device__ int member() const { return static_cast<int>(threadIdx.x) % size; }
  __device__ float sum(float x) const {
    return reduce(x, [](float a, float b) { return a + b; });
  }
  __device__ float largest(float x) const {
    return reduce(x, [](float a, float b) { return fmaxf(a, b); });
  }

  size_t shared_bytes() const { return sizeof(float) * (size / kWarp); }

 private:
  template <typename Join>
  __device__ float reduce(float x, Join join) const {
    for (int mask = smaller(size, kWarp) / 2; mask > 0; mask /= 2)
      x = join(x, from_other_lane(x, mask));
    if (size > kWarp) {
      auto* by_warp = shared_memory<float>();
      if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = x;
      __syncthreads();
      x = by_warp[0];
      for (int warp = 1; warp < size / kWarp; ++warp) x = join(x, by_warp[warp]);
      __syncthreads();
    }
    return x;
  }
};

}  // namespace tapeformer::cuda
