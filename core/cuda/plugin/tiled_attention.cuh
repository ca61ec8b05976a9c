// Attention in bf16 on tensor cores, after FlashAttention-2. A block owns 64 rows, of queries or of
// keys, and visits the other side a tile at a time. It fetches the next tile while it works on this
// one. Scores never leave the registers, and are in bits there, since 2^x is a single instruction.
#pragma once

#include <cfloat>

#include "core/cuda/plugin/attention.cuh"
#include "core/cuda/plugin/tiles.cuh"

namespace tapeformer::cuda {

constexpr int kForwardRows = 64, kBackwardRows = 32;  // of the other side
constexpr float kBitsInANat = 1.44269504F;

template <int kRows, int kSize>
struct KeyTiles {
  Tile<kRows, kSize> k, v;

  __device__ void start_filling(const Attention& c, const Head& head, Range keys) {
    k.start_filling(c.kv, head.key_at(keys.begin), c.key_columns, keys.end - keys.begin, c.size);
    v.start_filling(c.kv, head.value_at(keys.begin), c.key_columns, keys.end - keys.begin, c.size);
  }
};

template <int kRows, int kSize>
struct QueryTiles {
  Tile<kRows, kSize> q, dout;
  float log_sums[kRows], dots[kRows];

  __device__ void start_filling(const Attention& c, const Head& head, Range queries) {
    const int64_t first = queries.begin, rows = queries.end - first;
    q.start_filling(c.q, head.query_at(first), c.query_columns, rows, c.size);
    dout.start_filling(c.dout, head.output_at(first), c.heads * c.size, rows, c.size);
    if (const int row = static_cast<int>(threadIdx.x); row < kRows) {
      fetch(&log_sums[row], c.log_sums, head.statistic_at(first + row), row < rows);
      fetch(&dots[row], c.dots, head.statistic_at(first + row), row < rows);
    }
  }
};

// Calls work(i, tiles) for i from 0 to count - 1, once fill(i, tiles) has brought them. The barrier
// says both that these have arrived and that every warp has finished with the other buffer.
template <typename Tiles, typename Fill, typename Work>
__device__ void for_tiles(Tiles (&buffers)[2], int count, Fill fill, Work work) {
  for (int i = -1; i < count; ++i) {
    if (i >= 0) {
      wait_for_copies();
      __syncthreads();
    }
    if (i + 1 < count) fill(i + 1, buffers[(i + 1) & 1]);
    if (i >= 0) work(i, buffers[i & 1]);
  }
  wait_for_copies();  // of the block's own rows, if there was no tile
}

// The tile of this index, among `count` rows.
__device__ inline Range own_rows(int64_t index, int64_t count) {
  return {index * kOwnRows, smaller(count, (index + 1) * kOwnRows)};
}

// All the keys that one of these queries sees.
__device__ inline Range keys_near(const Head& head, Range queries) {
  return {head.keys_seen(queries.begin).begin, head.keys_seen(queries.end - 1).end};
}

__device__ inline int tiles_in(Range range, int rows) {
  return static_cast<int>(pieces_of(larger<int64_t>(0, range.end - range.begin), rows));
}

// Some rows of the other side, as columns of a tile that starts at the row `first`.
struct Columns {
  __device__ Columns(Range rows, int64_t first)
      : begin(static_cast<int>(rows.begin - first)), end(static_cast<int>(rows.end - first)) {}
  __device__ bool hold(int column) const { return column >= begin && column < end; }

  int begin, end;
};

// Turns dot products of the queries `own` with the keys from `first` on into scores. Most tiles lie
// wholly inside the mask, and take no test.
__device__ inline void make_scores(const Attention& c, const Head& head, Range own, int64_t first,
                                   Fragments<kForwardRows>& scores) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    scores.for_half(half, [&](float& score, int) { score *= c.scale * kBitsInANat; });
  if (!has(c.bias) && head.sees_all(own, {first, first + kForwardRows})) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t query = smaller(own.end - 1, own.begin + scores.row_of(half));
    const Columns seen(head.keys_seen(query), first);
    const auto is_seen = [&](int i) { return seen.hold(scores.column_of(i)); };
    scores.for_half(half, [&](float& score, int i) { score = is_seen(i) ? score : -INFINITY; });
    if (!has(c.bias)) continue;
    scores.for_half(half, [&](float& score, int i) {
      if (is_seen(i)) score += kBitsInANat * head.bias(query, first + scores.column_of(i));
    });
  }
}

template <int kSize>
struct ForwardTiles {
  Tile<kOwnRows, kSize> q;
  KeyTiles<kForwardRows, kSize> keys[2];
};

// With w = 2^(score - largest), each row keeps the sum of w and, for its entropy, that of w log w.
// The last queries go first, since under a causal mask they have the most to do.
template <int kSize>
__global__ void __launch_bounds__(kTiledThreads, kSize <= 64 ? 3 : 2)
    attend_in_tiles(const Attention c) {
  auto& tiles = *shared_memory<ForwardTiles<kSize>>();
  const int64_t count = pieces_of(c.queries, kOwnRows), index = blockIdx.x;
  const Head head(c, index / count / c.heads, index / count % c.heads);
  const Range own = own_rows(count - 1 - index % count, c.queries), keys = keys_near(head, own);
  const Team row_team{4};
  tiles.q.start_filling(c.q, head.query_at(own.begin), c.query_columns, own.end - own.begin,
                        c.size);
  Fragments<kSize> mixed;
  float largest[2] = {-FLT_MAX, -FLT_MAX}, totals[2] = {}, weighted_logs[2] = {};
  const auto fill = [&](int tile, auto& next) {
    next.start_filling(c, head, {keys.begin + int64_t{tile} * kForwardRows, keys.end});
  };
  for_tiles(tiles.keys, tiles_in(keys, kForwardRows), fill, [&](int tile, const auto& now) {
    Fragments<kForwardRows> scores;
    scores.add_dots(tiles.q, now.k);
    make_scores(c, head, own, keys.begin + int64_t{tile} * kForwardRows, scores);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float high = largest[half];
      scores.for_half(half, [&](float score, int) { high = fmaxf(high, score); });
      high = row_team.largest(high);
      const float shift = fmaxf(largest[half] - high, -FLT_MAX), shrink = quick_exp2(shift);
      largest[half] = high;
      totals[half] *= shrink;
      if (has(c.entropies)) {
        weighted_logs[half] = weighted_logs[half] * shrink + totals[half] * shift;
        scores.for_half(half, [&](float score, int) {
          weighted_logs[half] += quick_exp2(score - high) * fmaxf(score - high, -FLT_MAX);
        });
      }
      mixed.for_half(half, [&](float& value, int) { value *= shrink; });
      scores.for_half(half,
                      [&](float& score, int) { totals[half] += score = quick_exp2(score - high); });
    }
    mixed.add_mix(scores, now.v);
  });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = row_team.sum(totals[half]), weighted = row_team.sum(weighted_logs[half]);
    const int64_t query = own.begin + mixed.row_of(half);
    if (query >= own.end) continue;
    mixed.write_half(half, c.out, head.output_at(query), c.size, total == 0 ? 0 : 1 / total);
    if (row_team.member() != 0) continue;
    const int64_t at = head.statistic_at(query);
    const float high = largest[half] > -FLT_MAX ? largest[half] / kBitsInANat : -INFINITY;
    element(c.log_sums, at) = high + logf(total);
    store(c.largest_scores, at, high);
    store(c.entropies, at, total == 0 ? 0 : logf(total) - weighted / total / kBitsInANat);
  }
}

// The probabilities of a warp's own rows against a tile of the others, and the gradients of their
// scores. `queries` and `keys` are the rows that the tiles hold.
template <bool kOwnsKeys>
struct Weights {
  Fragments<kBackwardRows> p, slopes;

  template <typename OfQueries, typename OfKeys>
  __device__ Weights(const Attention& c, const Head& head, const OfQueries& of_queries,
                     Range queries, const OfKeys& of_keys, Range keys) {
    if constexpr (kOwnsKeys) {
      p.add_dots(of_keys.k, of_queries.q);
      slopes.add_dots(of_keys.v, of_queries.dout);
    } else {
      p.add_dots(of_queries.q, of_keys.k);
      slopes.add_dots(of_queries.dout, of_keys.v);
    }
    const bool is_whole = !has(c.bias) && head.sees_all(queries, keys);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = p.row_of(half);
      const auto query_of = [&](int i) { return kOwnsKeys ? p.column_of(i) : row; };
      p.for_half(half, [&](float& value, int i) {
        value = c.scale * value - of_queries.log_sums[query_of(i)];
      });
      const auto finish = [&](float& value, int i) {
        value = quick_exp2(value * kBitsInANat);
        slopes.at(half, i) = value * (slopes.at(half, i) - of_queries.dots[query_of(i)]);
      };
      if (is_whole) {
        p.for_half(half, finish);
        continue;
      }
      const int64_t own =
          kOwnsKeys ? keys.begin + row : smaller(queries.end - 1, queries.begin + row);
      const Columns seen = kOwnsKeys ? Columns(head.queries_near({own, own + 1}), queries.begin)
                                     : Columns(head.keys_seen(own), keys.begin);
      if (has(c.bias)) {
        p.for_half(half, [&](float& value, int i) {
          if (!seen.hold(p.column_of(i))) return;
          value += kOwnsKeys ? head.bias(queries.begin + p.column_of(i), own)
                             : head.bias(own, keys.begin + p.column_of(i));
        });
      }
      p.for_half(half, [&](float& value, int i) {
        finish(value, i);
        if (!seen.hold(p.column_of(i))) value = slopes.at(half, i) = 0;
      });
    }
  }
};

template <int kSize>
union BackwardTiles {
  struct {
    QueryTiles<kOwnRows, kSize> own;
    KeyTiles<kBackwardRows, kSize> others[2];
  } for_queries;
  struct {
    KeyTiles<kOwnRows, kSize> own;
    QueryTiles<kBackwardRows, kSize> others[2];
  } for_keys;
};

template <int kSize>
__device__ void query_gradients_in_tiles(const Attention& c, const Head& head, Range own) {
  auto& tiles = shared_memory<BackwardTiles<kSize>>()->for_queries;
  tiles.own.start_filling(c, head, own);
  const Range keys = keys_near(head, own);
  const auto first_of = [&](int tile) { return keys.begin + int64_t{tile} * kBackwardRows; };
  Fragments<kSize> dq;
  for_tiles(
      tiles.others, tiles_in(keys, kBackwardRows),
      [&](int tile, auto& next) {
        next.start_filling(c, head, {first_of(tile), keys.end});
      },
      [&](int tile, const auto& now) {
        const Weights<false> weights(c, head, tiles.own, own, now,
                                     {first_of(tile), first_of(tile + 1)});
        dq.add_mix(weights.slopes, now.k);
      });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t query = own.begin + dq.row_of(half);
    if (query < own.end) dq.write_half(half, c.dq, head.query_at(query), c.size, c.scale);
  }
}

// `head` is the first of the query heads that share these keys. The tiles of each come in turn.
// Rows past the last query are zeros, which add nothing.
template <int kSize>
__device__ void key_gradients_in_tiles(const Attention& c, const Head& head, Range own) {
  auto& tiles = shared_memory<BackwardTiles<kSize>>()->for_keys;
  tiles.own.start_filling(c, head, own);
  const Range near = head.queries_near(own);
  const int per_head = tiles_in(near, kBackwardRows);
  const auto queries_of = [&](int tile) {
    const int64_t first = near.begin + int64_t{tile % per_head} * kBackwardRows;
    return Range{first, smaller(c.queries, first + kBackwardRows)};
  };
  Fragments<kSize> dk, dv;
  for_tiles(
      tiles.others, per_head * static_cast<int>(c.heads / c.key_heads),
      [&](int tile, auto& next) {
        next.start_filling(c, head.after(tile / per_head), queries_of(tile));
      },
      [&](int tile, const auto& now) {
        const Weights<true> weights(c, head.after(tile / per_head), now, queries_of(tile),
                                    tiles.own, own);
        dk.add_mix(weights.slopes, now.q);
        dv.add_mix(weights.p, now.dout);
      });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t key = own.begin + dk.row_of(half);
    if (key >= own.end) continue;
    dk.write_half(half, c.dkv, head.key_at(key), c.size, c.scale);
    dv.write_half(half, c.dkv, head.value_at(key), c.size, 1);
  }
}

// The blocks of one key head of one sequence: those that own its keys, and then its queries.
__host__ __device__ inline int64_t gradient_blocks(const Attention& c) {
  return pieces_of(c.keys, kOwnRows) + c.heads / c.key_heads * pieces_of(c.queries, kOwnRows);
}

// Those blocks read the same rows, and are neighbours so that they find them in the cache.
template <int kSize>
__global__ void __launch_bounds__(kTiledThreads, kSize <= 64 ? 3 : 2)
    attention_gradients_in_tiles(const Attention c) {
  const int64_t key_head = blockIdx.x / gradient_blocks(c), index = blockIdx.x % gradient_blocks(c);
  const Head head(c, key_head / c.key_heads, key_head % c.key_heads * (c.heads / c.key_heads));
  const int64_t of_queries = index - pieces_of(c.keys, kOwnRows),
                count = pieces_of(c.queries, kOwnRows);
  if (of_queries < 0) return key_gradients_in_tiles<kSize>(c, head, own_rows(index, c.keys));
  query_gradients_in_tiles<kSize>(c, head.after(of_queries / count),
                                  own_rows(count - 1 - of_queries % count, c.queries));
}

}  // namespace tapeformer::cuda
