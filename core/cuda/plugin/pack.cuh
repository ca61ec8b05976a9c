// Eight neighbouring elements in one thread's registers. Memory moves fastest 16 bytes at a time,
// so that is how a pack moves where it is whole and aligned. Any other goes element by element, and
// so no kernel has to know about odd widths.
#pragma once

#include "core/cuda/plugin/access.cuh"

namespace tapeformer::cuda {

struct alignas(16) Pack {
  float values[kPack];

  __device__ float operator[](int i) const { return values[i]; }

  __device__ float sum() const {
    float total = 0;
#pragma unroll
    for (const float value : values) total += value;
    return total;
  }
  __device__ float largest() const {
    float most = values[0];
#pragma unroll
    for (int i = 1; i < kPack; ++i) most = fmaxf(most, values[i]);
    return most;
  }
};

// The pack of value(0), value(1), ...
template <typename Value>
__device__ Pack pack_of(Value value) {
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack.values[i] = value(i);
  return pack;
}

__device__ inline Pack operator+(const Pack& a, const Pack& b) {
  return pack_of([&](int i) { return a[i] + b[i]; });
}
__device__ inline Pack operator*(const Pack& a, const Pack& b) {
  return pack_of([&](int i) { return a[i] * b[i]; });
}
__device__ inline Pack operator*(float scale, const Pack& x) {
  return pack_of([&](int i) { return scale * x[i]; });
}

// Where a pack is in an array. It has only `count` elements if that is under 8, as at a row's end.
struct Place {
  int64_t first, count, step = 1;

  __device__ bool is_wide_in(const Array& array) const {
    return count >= kPack && step == 1 &&
           (reinterpret_cast<uintptr_t>(array.data) + first * (array.bf16 ? 2 : 4)) % 16 == 0;
  }
};

// Item i of a matrix whose rows are `width` long.
struct PackInRow {
  __device__ PackInRow(int64_t i, int64_t width)
      : row(i / pieces_of(width, kPack)),
        column((i - row * pieces_of(width, kPack)) * kPack),
        count(width - column) {}

  // The same columns, of a row that starts there.
  __device__ Place from(int64_t start) const { return {start + column, count}; }

  int64_t row, column, count;
};

// The elements that the place lacks are `absent`, as are all those of an absent array.
__device__ inline Pack load(const Array& array, Place place, float absent = 0) {
  if (!has(array) || !place.is_wide_in(array)) {
    const int count = has(array) ? static_cast<int>(smaller<int64_t>(place.count, kPack)) : 0;
    return pack_of(
        [&](int i) { return i < count ? load(array, place.first + i * place.step) : absent; });
  }
  if (array.bf16) {
    const uint4 all = elements_from<uint4>(array, place.first);
    const uint32_t pairs[] = {all.x, all.y, all.z, all.w};
    return pack_of([&](int i) {
      return __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xFFFF0000U);
    });
  }
  const float4 low = elements_from<float4>(array, place.first);
  const float4 high = elements_from<float4>(array, place.first + 4);
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

// It does nothing to an absent array.
__device__ inline void store(Array array, Place place, Pack x) {
  if (!has(array)) return;
  if (array.add) x = x + load(array, place);
  array.add = false;
  if (!place.is_wide_in(array)) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < place.count) store(array, place.first + i * place.step, x[i]);
    }
  } else if (array.bf16) {
    elements_from<uint4>(array, place.first) = {bf16_pair(x[0], x[1]), bf16_pair(x[2], x[3]),
                                                bf16_pair(x[4], x[5]), bf16_pair(x[6], x[7])};
  } else {
    elements_from<float4>(array, place.first) = {x[0], x[1], x[2], x[3]};
    elements_from<float4>(array, place.first + 4) = {x[4], x[5], x[6], x[7]};
  }
}

}  // namespace tapeformer::cuda
