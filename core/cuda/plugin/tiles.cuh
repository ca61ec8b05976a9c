// The matrices of the tiled attention: bf16 rows in shared memory, and f32 sums in a warp's
// registers.
#pragma once

#include "core/cuda/plugin/pack.cuh"

namespace tapeformer::cuda {

constexpr int kOwnRows = 64, kTiledThreads = 128;  // so each warp owns 16 rows

// Starts to copy the elements from i on to shared memory, or zeros if they are not `present`.
template <typename T>
__device__ void fetch(T* to, const Array& from, int64_t i, bool present) {
  start_copy(to, present ? &elements_from<T>(from, i) : reinterpret_cast<T*>(from.data), present);
}

// Rows of one head. `kSize` is the head size, rounded up.
template <int kRows, int kSize>
struct Tile {
  alignas(16) uint16_t cells[kRows][kSize + 8];  // the gap keeps the rows out of each other's banks

  // What lies past `rows` or `columns` becomes zero.
  __device__ void start_filling(const Array& from, int64_t first, int64_t stride, int64_t rows,
                                int64_t columns) {
    constexpr int kPacks = kSize / kPack, kRowsAtOnce = kTiledThreads / kPacks;
    const int row = static_cast<int>(threadIdx.x) / kPacks;
    const int column = static_cast<int>(threadIdx.x) % kPacks * kPack;
    const int present = column < columns ? static_cast<int>(smaller<int64_t>(rows, kRows)) : 0;
    const Array halves{from.data, from.bytes, true};
    int64_t source = first + row * stride + column;
#pragma unroll
    for (int done = 0; done < kRows; done += kRowsAtOnce, source += kRowsAtOnce * stride) {
      fetch(reinterpret_cast<uint4*>(&cells[row + done][column]), halves, source,
            row + done < present);
    }
  }

  // The 16 x 16 square at this place.
  __device__ void load(uint32_t (&to)[4], int row, int column, bool transposed) const {
    const int lane = static_cast<int>(threadIdx.x) % kWarp;
    load_fragments(to, &cells[row + lane % 16][column + lane / 16 * 8], transposed);
  }
};

// A warp's f32 matrix of 16 rows. A lane holds part of two rows, which are 8 apart: its `halves`.
template <int kColumns>
struct Fragments {
  float values[kColumns / 8][4] = {};

  // Within the block's 64.
  __device__ static int row_of(int half) {
    return static_cast<int>(threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4) + 8 * half;
  }

  // This lane's i-th value of one of them, and its column.
  __device__ float& at(int half, int i) { return values[i / 2][2 * half + i % 2]; }
  __device__ static int column_of(int i) {
    return i / 2 * 8 + static_cast<int>(threadIdx.x) % 4 * 2 + i % 2;
  }

  // Calls visit(value, i) for each of those.
  template <typename Visit>
  __device__ void for_half(int half, Visit visit) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) visit(at(half, i), i);
  }

  // Adds the dot product of each of the warp's rows of `own` with each row of `other`.
  template <int kSize>
  __device__ void add_dots(const Tile<kOwnRows, kSize>& own, const Tile<kColumns, kSize>& other) {
#pragma unroll
    for (int k = 0; k < kSize; k += 16) {
      uint32_t a[4], b[4];
      own.load(a, static_cast<int>(threadIdx.x) / kWarp * 16, k, false);
#pragma unroll
      for (int n = 0; n < kColumns / 16; ++n) {
        other.load(b, 16 * n, k, false);
        multiply_fragments(values[2 * n], a, b[0], b[2]);
        multiply_fragments(values[2 * n + 1], a, b[1], b[3]);
      }
    }
  }

  // Adds weights[16, kRows] times `rows`, with the weights rounded to bf16.
  template <int kRows>
  __device__ void add_mix(const Fragments<kRows>& weights, const Tile<kRows, kColumns>& rows) {
#pragma unroll
    for (int k = 0; k < kRows / 16; ++k) {
      uint32_t a[4], b[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float(&four)[4] = weights.values[2 * k + i / 2];
        a[i] = bf16_pair(four[i % 2 * 2], four[i % 2 * 2 + 1]);
      }
#pragma unroll
      for (int n = 0; n < kColumns / 16; ++n) {
        rows.load(b, 16 * k, 16 * n, true);
        multiply_fragments(values[2 * n], a, b[0], b[1]);
        multiply_fragments(values[2 * n + 1], a, b[2], b[3]);
      }
    }
  }

  // Two neighbours at a time. `first` and `columns` are even.
  __device__ void write_half(int half, const Array& out, int64_t first, int64_t columns,
                             float scale) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; i += 2) {
      if (column_of(i) >= columns) continue;
      const int64_t place = first + column_of(i);
      float2 pair = {scale * at(half, i), scale * at(half, i + 1)};
      if (out.add) pair = {pair.x + load(out, place), pair.y + load(out, place + 1)};
      if (out.bf16) {
        elements_from<uint32_t>(out, place) = bf16_pair(pair.x, pair.y);
      } else {
        elements_from<float2>(out, place) = pair;
      }
    }
  }
};

}  // namespace tapeformer::cuda
