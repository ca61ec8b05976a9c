// How each call's work is spread over blocks and threads.
#pragma once

#include "core/cuda/plugin/items.cuh"
#include "core/cuda/plugin/rows.cuh"
#include "core/cuda/plugin/tiled_attention.cuh"

namespace tapeformer::cuda {

constexpr int kBlockThreads = 128, kWideTeam = 256;

template <typename Call>
struct Items {
  Call call;
  int64_t count;
};

template <typename Call>
__global__ void __launch_bounds__(kBlockThreads) each_item(const Items<Call> items) {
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

template <typename Call, int kTeam>
__global__ void __launch_bounds__(kWideTeam) each_row(const Call call) {
  const int64_t row = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kTeam;
  if (row < call.count) do_row(call, row, Team<kTeam>());
}

// A row of a vocabulary's width gets a whole block, and any other a warp.
template <typename Call>
void start(const Call& call, cudaStream_t stream) {
  constexpr int64_t kWidestForAWarp = 2048;
  if constexpr (!requires { do_row(call, 0, Team<kWarp>()); }) {
    start_items(call, call.count, stream);
  } else if (call.count > 0 && call.width > kWidestForAWarp) {
    launch(each_row<Call, kWideTeam>, {call.count, kWideTeam, sizeof(float) * kWideTeam / kWarp},
           stream, call);
  } else if (call.count > 0) {
    launch(each_row<Call, kWarp>, {pieces_of(call.count, kBlockThreads / kWarp), kBlockThreads},
           stream, call);
  }
}

template <int kSize>
void start_tiles(const Attention& c, cudaStream_t stream) {
  if (c.pass == Attention::kKeys) {
    const int64_t blocks = c.batch * c.key_heads * pieces_of(c.keys, kOwnRows);
    return launch(key_gradients_in_tiles<kSize>,
                  {blocks, kTiledThreads, sizeof(BackwardTiles<kSize, true>)}, stream, c);
  }
  const int64_t blocks = c.batch * c.heads * pieces_of(c.queries, kOwnRows);
  if (c.pass == Attention::kForward)
    return launch(attend_in_tiles<kSize>, {blocks, kTiledThreads, sizeof(ForwardTiles<kSize>)},
                  stream, c);
  launch(query_gradients_in_tiles<kSize>,
         {blocks, kTiledThreads, sizeof(BackwardTiles<kSize, false>)}, stream, c);
}

inline void start(const Attention& c, cudaStream_t stream) {
  const int64_t rows =
      c.batch * (c.pass == Attention::kKeys ? c.key_heads * c.keys : c.heads * c.queries);
  if (c.pass == Attention::kDots) return start_items(c, rows, stream);
  if (c.pass == Attention::kBias) return start_items(c, c.batch * c.distances * c.heads, stream);
  if (rows == 0) return;
  if (c.tiled)
    return c.size <= 32   ? start_tiles<32>(c, stream)
           : c.size <= 64 ? start_tiles<64>(c, stream)
                          : start_tiles<128>(c, stream);
  if (c.pass == Attention::kKeys)
    return launch(key_gradients, {rows, kWarp, RowMixer::shared_bytes(c.size, 2)}, stream, c);
  launch(c.pass == Attention::kForward ? attend : query_gradients,
         {rows, kWarp, RowMixer::shared_bytes(c.size, 1)}, stream, c);
}

}  // namespace tapeformer::cuda
