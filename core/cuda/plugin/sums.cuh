// Sums along the middle axis. Each thread adds up its share of the terms, and then the threads that
// share a result halve their number until one is left.
#pragma once

#include "core/cuda/plugin/pack.cuh"

namespace tapeformer::cuda {

// Neighbouring threads read neighbouring memory: other columns or, if there is one column, other
// terms.
__device__ inline void sum_in_block(const Sums& c, int64_t block) {
  const bool one_column = c.inner == 1;
  const int thread = static_cast<int>(threadIdx.x), results = kSumThreads / c.sharers;
  const int sharer = one_column ? thread % c.sharers : thread / results;
  const PackInRow own(block * results + (one_column ? thread / c.sharers : thread % results),
                      c.inner);
  const int64_t outer = own.row / c.parts, terms_in_a_step = one_column ? kPack : 1;
  const int64_t terms = outer < c.outer ? c.terms : 0;
  Pack total{};
  for (int64_t term = (own.row % c.parts * c.sharers + sharer) * terms_in_a_step; term < terms;
       term += c.parts * c.sharers * terms_in_a_step) {
    const Pack x = load(c.x, Place{(outer * terms + term) * c.inner + own.column,
                                   one_column ? terms - term : own.count});
    total = total + (c.squares ? x * x : x);
  }
  if (one_column) total = {{total.sum()}};

  auto* totals = shared_memory<Pack>();
  totals[thread] = total;
  for (int left = c.sharers / 2; left > 0; left /= 2) {
    __syncthreads();
    if (sharer < left)
      totals[thread] = total = total + totals[thread + left * (one_column ? 1 : results)];
  }
  if (sharer > 0 || outer >= c.outer) return;
  store(c.out, own.from(own.row * c.inner), pack_of([&](int i) {
          return c.root ? larger(sqrtf(total[i]), c.least) : c.scale * total[i];
        }));
}

__global__ void __launch_bounds__(kSumThreads) one_sum(const Sums c) {
  sum_in_block(c, blockIdx.x);
}

__global__ void __launch_bounds__(kSumThreads) many_sums(const ManySums c) {
  const auto own = entry_of<ListedSums>(c.table, blockIdx.x);
  sum_in_block(own.sums, blockIdx.x - own.first);
}

}  // namespace tapeformer::cuda
