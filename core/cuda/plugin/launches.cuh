// How each call's work is spread over blocks and threads.
#pragma once

#include "core/cuda/plugin/items.cuh"
#include "core/cuda/plugin/norm.cuh"
#include "core/cuda/plugin/rows.cuh"
#include "core/cuda/plugin/sums.cuh"
#include "core/cuda/plugin/tiled_attention.cuh"
#include "core/cuda/plugin/update.cuh"

namespace tapeformer::cuda {

constexpr int kBlockThreads = 128, kWideTeam = 256;

template <typename Call>
struct Items {
  Call call;
  int64_t count;
};

template <typename Call>
__global__ void __launch_bounds__(kBlockThreads, 6) each_item(const Items<Call> items) {
  for (int64_t i = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; i < items.count;
       i += int64_t{gridDim.x} * kBlockThreads)
    do_item(items.call, i);
}

template <typename Call>
void start_items(const Call& call, int64_t count, cudaStream_t stream) {
  constexpr int64_t kMostBlocks = 1 << 14;
  if (count > 0)
    launch(each_item<Call>, {smaller(kMostBlocks, pieces_of(count, kBlockThreads)), kBlockThreads},
           stream, {call, count});
}

template <typename Call>
struct Rows {
  Call call;
  Team team;
};

template <typename Call>
__global__ void __launch_bounds__(kWideTeam) each_row(const Rows<Call> rows) {
  const int64_t row = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / rows.team.size;
  if (row < rows.call.count) do_row(rows.call, row, rows.team);
}

// Teams that fit in a warp share a block.
inline Grid grid_of(int64_t teams, Team team) {
  const int threads = team.size > kWarp ? team.size : kBlockThreads;
  return {pieces_of(teams, threads / team.size), static_cast<unsigned>(threads),
          team.shared_bytes()};
}

// A row of a vocabulary's width gets a whole block, and any other a warp.
template <typename Call>
void start(const Call& call, cudaStream_t stream) {
  constexpr int64_t kWidestForAWarp = 2048;
  if constexpr (!requires { do_row(call, 0, Team()); }) {
    start_items(call, call.count, stream);
  } else if (call.count > 0) {
    const Team team{call.width > kWidestForAWarp ? kWideTeam : kWarp};
    launch(each_row<Call>, grid_of(call.count, team), stream, {call, team});
  }
}

inline void start(const Norm& c, cudaStream_t stream) {
  if (c.count == 0) return;
  const bool held = c.width <= int64_t{c.team_size} * kPack;
  const auto forward = held ? norm_forward<true> : norm_forward<false>;
  const auto backward = held ? norm_backward<true> : norm_backward<false>;
  launch(c.backward ? backward : forward, grid_of(c.teams, {c.team_size}), stream, c);
}

inline void start(const Sums& c, cudaStream_t stream) {
  launch(one_sum, {c.blocks, kSumThreads, kSumThreads * sizeof(Pack)}, stream, c);
}

inline void start(const ManySums& c, cudaStream_t stream) {
  launch(many_sums, {c.blocks, kSumThreads, kSumThreads * sizeof(Pack)}, stream, c);
}

template <int kSize>
void start_tiles(const Attention& c, cudaStream_t stream) {
  if (c.pass == Attention::kForward) {
    const int64_t blocks = c.batch * c.heads * pieces_of(c.queries, kOwnRows);
    return launch(attend_in_tiles<kSize>, {blocks, kTiledThreads, sizeof(ForwardTiles<kSize>)},
                  stream, c);
  }
  launch(attention_gradients_in_tiles<kSize>,
         {c.batch * c.key_heads * gradient_blocks(c), kTiledThreads, sizeof(BackwardTiles<kSize>)},
         stream, c);
}

inline void start(const Attention& c, cudaStream_t stream) {
  const bool forward = c.pass == Attention::kForward;
  const int64_t queries = c.batch * c.heads * c.queries;
  const int64_t rows = queries + (forward ? 0 : c.batch * c.key_heads * c.keys);
  if (c.pass == Attention::kDots) return start_items(c, queries, stream);
  if (c.pass == Attention::kBias) return start_items(c, c.batch * c.distances * c.heads, stream);
  if (rows == 0) return;
  if (c.tiled)
    return c.size <= 32   ? start_tiles<32>(c, stream)
           : c.size <= 64 ? start_tiles<64>(c, stream)
                          : start_tiles<128>(c, stream);
  launch(forward ? attend : attention_gradients,
         {rows, kWarp, RowMixer::shared_bytes(c.size, forward ? 1 : 2)}, stream, c);
}

}  // namespace tapeformer::cuda
