// How sums are cut into passes, blocks and threads.

#include <algorithm>
#include <bit>

#include "core/cuda/lowering.h"

namespace tapeformer::cuda {
namespace {

// One pass, but for its arrays and what it does to the values. A step is one pack for a thread to
// load: of columns or, if there is only one column, of terms.
Sums plan_pass(const kernel::Sum& c) {
  constexpr int64_t kMostSteps = 32, kStepsOfALongSum = 8, kStepsOfAShortSum = 4;
  const int64_t steps = c.inner == 1 ? packs_of(c.count) : c.count;
  const int64_t most_sharers = c.inner == 1 ? kSumThreads : kRowsOfShares / kMostSteps;
  const int64_t parts =
      steps <= most_sharers * kMostSteps ? 1 : divided_up(steps, most_sharers * kStepsOfALongSum);
  const auto sharers = static_cast<int>(
      std::bit_ceil<uint64_t>(std::min(most_sharers, divided_up(steps, kStepsOfAShortSum))));
  return {.outer = c.outer,
          .terms = c.count,
          .parts = parts,
          .inner = c.inner,
          .blocks = divided_up(c.outer * parts * packs_of(c.inner), kSumThreads / sharers),
          .sharers = sharers,
          .scale = 1};
}

}  // namespace

void sum_in_passes(kernel::Sum c, std::optional<float> least) {
  Sums pass = plan_pass(c);
  if (pass.blocks == 0) return;
  pass.squares = least.has_value();
  while (pass.parts > 1) {
    const Tensor parts = Tensor::empty({c.outer, pass.parts, c.inner});
    pass.x = on_gpu(c.x);
    pass.out = on_gpu(parts);
    append(pass);
    c.x = parts;
    c.count = pass.parts;
    pass = plan_pass(c);
  }
  pass.x = on_gpu(c.x);
  pass.out = on_gpu(c.out);
  pass.scale = c.scale;
  pass.root = least.has_value();
  pass.least = least.value_or(0);
  gpu().append_later(pass, c.x, c.out.tensor);
}

ColumnSums::ColumnSums(int64_t groups, const Destination& out) : out(out) {
  if (out) shares = Tensor::empty({groups, out.tensor.elements()});
}

void ColumnSums::finish() const {
  if (out)
    sum_in_passes({.x = shares, .count = shares.rows(), .inner = shares.columns(), .out = out});
}

}  // namespace tapeformer::cuda
