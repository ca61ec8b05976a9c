// Attention in bf16 on tensor cores, after FlashAttention-2. A block owns 64 rows, of queries or of
// keys, and visits the other side a tile at a time. Scores never leave the registers.
#pragma once

#include <cfloat>

#include "core/cuda/plugin/attention.cuh"

namespace tapeformer::cuda {

constexpr int kOwnRows = 64, kTiledThreads = 128;     // so each warp owns 16 rows
constexpr int kForwardRows = 64, kBackwardRows = 32;  // of the other side

// Rows of one head in shared memory. `kSize` is the head size, rounded up.
template <int kRows, int kSize>
struct Tile {
  uint16_t cells[kRows][kSize + 8];  // the gap keeps the rows out of each other's banks

  // What lies past `rows` or `columns` becomes zero.
  __device__ void fill(const Array& from, int64_t first, int64_t stride, int64_t rows,
                       int64_t columns) {
    for (int i = static_cast<int>(threadIdx.x) * 8; i < kRows * kSize; i += kTiledThreads * 8) {
      const int row = i / kSize, column = i % kSize;
      *reinterpret_cast<uint4*>(&cells[row][column]) =
          row < rows && column < columns ? element<uint4>(from, (first + row * stride + column) / 8)
                                         : uint4{};
    }
  }

  // The 16 x 16 square at this place.
  __device__ void load(uint32_t (&to)[4], int row, int column, bool transposed) const {
    const int lane = Team<kWarp>::member();
    load_fragments(to, &cells[row + lane % 16][column + lane / 16 * 8], transposed);
  }
};

// A warp's f32 matrix of 16 rows. A lane holds part of two rows, which are 8 apart: its `halves`.
template <int kColumns>
struct Sums {
  float values[kColumns / 8][4] = {};

  // Within the block's 64.
  __device__ static int row_of(int half) {
    return static_cast<int>(threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4) + 8 * half;
  }

  // Calls visit(value, column) for this lane's part of one of them.
  template <typename Visit>
  __device__ void for_half(int half, Visit visit) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i)
      visit(values[i / 2][2 * half + i % 2],
            i / 2 * 8 + static_cast<int>(threadIdx.x) % 4 * 2 + i % 2);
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
  __device__ void add_mix(const Sums<kRows>& weights, const Tile<kRows, kColumns>& rows) {
#pragma unroll
    for (int k = 0; k < kRows / 16; ++k) {
      uint32_t a[4], b[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float(&four)[4] = weights.values[2 * k + i / 2];
        a[i] = bf16_bits(four[i % 2 * 2]) | bf16_bits(four[i % 2 * 2 + 1]) << 16;
      }
#pragma unroll
      for (int n = 0; n < kColumns / 16; ++n) {
        rows.load(b, 16 * k, 16 * n, true);
        multiply_fragments(values[2 * n], a, b[0], b[1]);
        multiply_fragments(values[2 * n + 1], a, b[2], b[3]);
      }
    }
  }

  __device__ void write_half(int half, const Array& out, int64_t first, int64_t columns,
                             float scale) {
    for_half(half, [&](float value, int column) {
      if (column < columns) store(out, first + column, scale * value);
    });
  }
};

// The block's rows, among `count` for each of `heads` in each sequence.
struct Owned {
  __device__ Owned(int64_t count, int64_t heads) {
    const int64_t tiles = pieces_of(count, kOwnRows), index = blockIdx.x;
    sequence = index / tiles / heads;
    head = index / tiles % heads;
    first = index % tiles * kOwnRows;
    end = smaller(count, first + kOwnRows);
  }
  int64_t sequence, head, first, end;
};

template <int kSize>
struct ForwardTiles {
  Tile<kOwnRows, kSize> q;
  Tile<kForwardRows, kSize> k, v;
};

template <int kSize>
__global__ void __launch_bounds__(kTiledThreads) attend_in_tiles(const Attention c) {
  auto& tiles = *shared_memory<ForwardTiles<kSize>>();
  const Owned own(c.queries, c.heads);
  const Head head(c, own.sequence, own.head);
  tiles.q.fill(c.q, head.query_at(own.first), c.query_columns, own.end - own.first, c.size);
  Sums<kSize> mixed;
  float largest[2] = {-FLT_MAX, -FLT_MAX}, totals[2] = {};
  const int64_t end = head.keys_seen(own.end - 1).end;
  for (int64_t first = head.keys_seen(own.first).begin; first < end; first += kForwardRows) {
    tiles.k.fill(c.kv, head.key_at(first), c.key_columns, end - first, c.size);
    tiles.v.fill(c.kv, head.value_at(first), c.key_columns, end - first, c.size);
    __syncthreads();
    Sums<kForwardRows> scores;
    scores.add_dots(tiles.q, tiles.k);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t query = smaller(own.end - 1, own.first + scores.row_of(half));
      const Range keys = head.keys_seen(query);
      float high = largest[half];
      scores.for_half(half, [&](float& score, int column) {
        score =
            keys.holds(first + column) ? head.score_from(score, query, first + column) : -INFINITY;
        high = fmaxf(high, score);
      });
      for (int mask = 1; mask < 4; mask *= 2) high = fmaxf(high, from_other_lane(high, mask));
      const float shrink = expf(largest[half] - high);
      largest[half] = high;
      totals[half] *= shrink;
      mixed.for_half(half, [&](float& value, int) { value *= shrink; });
      scores.for_half(half, [&](float& score, int) { totals[half] += score = expf(score - high); });
    }
    mixed.add_mix(scores, tiles.v);
    __syncthreads();
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float total = totals[half];
    for (int mask = 1; mask < 4; mask *= 2) total += from_other_lane(total, mask);
    const int64_t query = own.first + mixed.row_of(half);
    if (query >= own.end) continue;
    mixed.write_half(half, c.out, head.output_at(query), c.size, total == 0 ? 0 : 1 / total);
    if (threadIdx.x % 4 == 0)
      element(c.log_sums, head.statistic_at(query)) = largest[half] + logf(total);
  }
}

template <int kSize, bool kOwnsKeys>
struct BackwardTiles {
  Tile<kOwnsKeys ? kBackwardRows : kOwnRows, kSize> q, dout;
  Tile<kOwnsKeys ? kOwnRows : kBackwardRows, kSize> k, v;

  __device__ void fill_queries(const Attention& c, const Head& head, int64_t first, int64_t end) {
    q.fill(c.q, head.query_at(first), c.query_columns, end - first, c.size);
    dout.fill(c.dout, head.output_at(first), c.heads * c.size, end - first, c.size);
  }
  __device__ void fill_keys(const Attention& c, const Head& head, int64_t first, int64_t end) {
    k.fill(c.kv, head.key_at(first), c.key_columns, end - first, c.size);
    v.fill(c.kv, head.value_at(first), c.key_columns, end - first, c.size);
  }

  // The probabilities of the own rows against the others, and the gradients of their scores.
  __device__ void weigh(const Attention& c, const Head& head, int64_t own, int64_t other,
                        Sums<kBackwardRows>& p, Sums<kBackwardRows>& slopes) const {
    if constexpr (kOwnsKeys) {
      p.add_dots(k, q);
      slopes.add_dots(v, dout);
    } else {
      p.add_dots(q, k);
      slopes.add_dots(dout, v);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int i = 0;
      p.for_half(half, [&](float& value, int column) {
        const int64_t query = kOwnsKeys ? other + column : own + p.row_of(half);
        const int64_t key = kOwnsKeys ? own + p.row_of(half) : other + column;
        const bool seen = query < c.queries && head.keys_seen(query).holds(key);
        float& slope = slopes.values[i / 2][2 * half + i % 2];
        ++i;
        value = seen ? expf(head.score_from(value, query, key) -
                            element(c.log_sums, head.statistic_at(query)))
                     : 0;
        slope = seen ? value * (slope - element(c.dots, head.statistic_at(query))) : 0;
      });
    }
  }
};

template <int kSize>
__global__ void __launch_bounds__(kTiledThreads) query_gradients_in_tiles(const Attention c) {
  auto& tiles = *shared_memory<BackwardTiles<kSize, false>>();
  const Owned own(c.queries, c.heads);
  const Head head(c, own.sequence, own.head);
  tiles.fill_queries(c, head, own.first, own.end);
  Sums<kSize> dq;
  const int64_t end = head.keys_seen(own.end - 1).end;
  for (int64_t first = head.keys_seen(own.first).begin; first < end; first += kBackwardRows) {
    tiles.fill_keys(c, head, first, end);
    __syncthreads();
    Sums<kBackwardRows> p, slopes;
    tiles.weigh(c, head, own.first, first, p, slopes);
    dq.add_mix(slopes, tiles.k);
    __syncthreads();
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t query = own.first + dq.row_of(half);
    if (query < own.end) dq.write_half(half, c.dq, head.query_at(query), c.size, c.scale);
  }
}

template <int kSize>
__global__ void __launch_bounds__(kTiledThreads) key_gradients_in_tiles(const Attention c) {
  auto& tiles = *shared_memory<BackwardTiles<kSize, true>>();
  const Owned own(c.keys, c.key_heads);
  const int64_t group = c.heads / c.key_heads;
  const Head any(c, own.sequence, own.head * group);
  tiles.fill_keys(c, any, own.first, own.end);
  const Range queries = any.queries_near({own.first, own.end});
  Sums<kSize> dk, dv;
  for (int64_t member = 0; member < group; ++member) {
    const Head head(c, own.sequence, own.head * group + member);
    for (int64_t first = queries.begin; first < queries.end; first += kBackwardRows) {
      tiles.fill_queries(c, head, first, c.queries);
      __syncthreads();
      Sums<kBackwardRows> p, slopes;
      tiles.weigh(c, head, own.first, first, p, slopes);
      dk.add_mix(slopes, tiles.q);
      dv.add_mix(p, tiles.dout);
      __syncthreads();
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t key = own.first + dk.row_of(half);
    if (key >= own.end) continue;
    dk.write_half(half, c.dkv, any.key_at(key), c.size, c.scale);
    dv.write_half(half, c.dkv, any.value_at(key), c.size, 1);
  }
}

}  // namespace tapeformer::cuda
