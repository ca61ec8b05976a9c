// Attention for one new token of each sequence, as in generation. A tile would have one lane in
// use, so this reads the cached keys and values where they lie.

#if defined(TAPEFORMER_ATTENTION_ONE_QUERY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_ATTENTION_ONE_QUERY_INL_H
#undef TAPEFORMER_ATTENTION_ONE_QUERY_INL_H
#else
#define TAPEFORMER_ATTENTION_ONE_QUERY_INL_H
#endif

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

inline bool has_one_plain_query(const kernel::Attention& call,
                                const kernel::AttentionDetail& detail) {
  return call.queries.shape()[1] == 1 && !call.relative_bias && call.options.cap == 0 &&
         !detail.largest_scores;
}

// The first key that the query sees, and the one after the last.
inline std::pair<int64_t, int64_t> keys_seen(const kernel::Attention& call, int64_t sequence) {
  const AttentionMask& mask = call.options.mask;
  const auto own = [&](const Tensor& counts, int64_t otherwise) -> int64_t {
    return counts ? address_of<int32_t>(counts)[sequence] : otherwise;
  };
  const int64_t stored = call.keys_values.shape()[1], position = mask.first_query;
  int64_t begin = std::max<int64_t>(0, own(mask.key_starts, 0));
  int64_t end = std::min(stored, own(mask.key_lengths, stored));
  if (mask.causal) end = std::min(end, position + 1);
  if (mask.window > 0) {
    const int64_t window = std::min(mask.window, stored + position + 1);
    begin = std::max(begin, position + 1 - window);
    end = std::min(end, position + window);
  }
  return {begin, std::max(begin, end)};
}

// One head. `scratch` has room for a score for each key, and then for the head's size.
HWY_NOINLINE inline void attend_with_one_query(const kernel::Attention& call, int64_t sequence,
                                               int64_t head, float* scratch) {
  const Heads& heads = call.options.heads;
  const int64_t size = heads.size, stride = call.keys_values.columns(),
                stored = call.keys_values.shape()[1];
  const std::pair seen = keys_seen(call, sequence);
  const int64_t count = seen.second - seen.first;
  const Cursor query = Cursor(call.queries) + (sequence * call.queries.columns() + head * size);
  const Cursor keys = Cursor(call.keys_values) +
                      ((sequence * stored + seen.first + 1) * stride - 2 * heads.key_width() +
                       head / (heads.queries / heads.keys) * size);
  const Cursor values = keys + heads.key_width();
  float *const scores = scratch, *const mixed = scratch + stored;

  Vec most = splat(std::numeric_limits<float>::lowest());
  for_chunks(count, [&](auto some) TAPEFORMER_INLINED {
    Square products;
    for (int64_t i = 0; i < some.count; ++i) {
      const Cursor key = keys + (some.index + i) * stride;
      (key + kLanes * stride).prefetch(size);
      Vec sum = splat(0);
      for_chunks(size, [&](auto at) TAPEFORMER_INLINED {
        sum = hn::MulAdd(at.load(query), at.load(key), sum);
      });
      products.rows[i] = sum;
    }
    const Vec scaled = splat(call.options.scale) * products.sums();
    some.store(scaled, scores);
    most = hn::Max(most, some.valid(scaled, -kInfinity));
  });
  const float largest = max_of(most);
  Vec totals = splat(0);
  for_chunks(count, [&](auto some) TAPEFORMER_INLINED {
    const Vec weights = some.valid(bounded_exponential(some.load(scores) - splat(largest)));
    some.store(weights, scores);
    totals = totals + weights;
  });
  const float total = sum_of(totals) == 0 ? 1 : sum_of(totals);  // with no key, the result is zeros

  std::fill_n(mixed, size, 0.0F);
  for (int64_t i = 0; i < count; ++i) {
    const Cursor value = values + i * stride;
    (value + kLanes * stride).prefetch(size);
    for_chunks(size, [&](auto at) TAPEFORMER_INLINED {
      at.store(hn::MulAdd(splat(scores[i]), at.load(value), at.load(mixed)), mixed);
    });
  }
  const int64_t index = sequence * heads.queries + head;
  const Cursor out = Cursor(call.output) + index * size;
  for_chunks(size,
             [&](auto at) TAPEFORMER_INLINED { at.store(splat(1 / total) * at.load(mixed), out); });
  address_of(call.log_sums)[index] = largest + std::log(total);
}

inline void attend_with_one_query(const kernel::Attention& call) {
  const Heads& heads = call.options.heads;
  const int64_t tasks = call.queries.shape()[0] * heads.queries,
                stored = call.keys_values.shape()[1];
  const int64_t cost = 2 * stored * heads.size, floats = round_up(stored + heads.size, 32);
  const Tensor scratch = Tensor::empty({threads_for(tasks, cost), floats});
  parallel_for(tasks, cost, [&](Range range) HWY_ATTR {
    for (int64_t task = range.begin; task < range.end; ++task)
      attend_with_one_query(call, task / heads.queries, task % heads.queries,
                            address_of(scratch) + range.thread * floats);
  });
}

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
