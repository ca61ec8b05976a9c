// The softmax of one tile of attention scores, [keys, kTile], and its gradient. Each query has a
// lane to itself, and a bundle holds two keys, so the number of keys is even.

#if defined(TAPEFORMER_ATTENTION_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_ATTENTION_SOFTMAX_INL_H
#undef TAPEFORMER_ATTENTION_SOFTMAX_INL_H
#else
#define TAPEFORMER_ATTENTION_SOFTMAX_INL_H
#endif

#include "core/cpu/attention_operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

static_assert(kBundle * kLanes == 2 * kTile);

// A value for each query, once for each key of a bundle.
HWY_INLINE Bundle for_both_keys(const float* by_query) {
  const Vec low = hn::LoadU(Floats(), by_query);
  const Vec high = hn::LoadU(Floats(), by_query + kLanes);
  return {{low, high, low, high}};
}

// e^(scores - shifts). The subtraction comes first, so that large scores lose nothing.
template <bool kRough>
HWY_INLINE Bundle weights_of(const Bundle& scores, const Bundle& shifts) {
  if (kRough) return rough_power_of_two((scores - shifts) * splat(kLog2E));
  return bounded_exponential(scores - shifts);
}

// These write the bundle of the keys from `key` on, as words for mix_keys and for mix_queries.
template <bool kPairs>
HWY_INLINE void store_across_keys(const Bundle& v, int64_t key, float* to) {
  if (!kPairs) return Chunks{key * kTile}.store(v, to);
  hn::StoreU(pair_across(v.parts[0], v.parts[2]), Floats(), to + key * kLanes);
  hn::StoreU(pair_across(v.parts[1], v.parts[3]), Floats(), to + (key + 1) * kLanes);
}

template <bool kPairs>
HWY_INLINE void store_along_queries(const Bundle& v, int64_t key, float* to) {
  if (!kPairs) return Chunks{key * kTile}.store(v, to);
  hn::StoreU(pair_along(v.parts[0], v.parts[1]), Floats(), to + key * kLanes);
  hn::StoreU(pair_along(v.parts[2], v.parts[3]), Floats(), to + (key + 1) * kLanes);
}

// Gives -infinity to the scores of the keys in [first, end) that lie outside a query's run.
HWY_INLINE void mask_scores(float* scores, int64_t first, int64_t end, const int32_t* begins,
                            const int32_t* ends) {
  for_chunks(kTile, [&](auto at) TAPEFORMER_INLINED {
    const auto run_begin = hn::LoadU(Ints(), begins + at.index);
    const auto run_end = hn::LoadU(Ints(), ends + at.index);
    auto key = hn::Set(Ints(), static_cast<int32_t>(first));
#pragma GCC unroll 4
    for (int64_t i = 0; i < (end - first) * kTile; i += kTile, key = key + hn::Set(Ints(), 1)) {
      const auto seen = hn::RebindMask(Floats(), hn::AndNot(key < run_begin, key < run_end));
      at.store(hn::IfThenElse(seen, at.load(scores + i), splat(-kInfinity)), scores + i);
    }
  });
}

HWY_NOINLINE inline void cap_scores(float* scores, int64_t keys, float cap) {
  for_chunks(keys * kTile, [&](auto at) TAPEFORMER_INLINED {
    at.store(splat(cap) * hyperbolic_tangent(at.load(scores) * splat(1 / cap)), scores);
  });
}

// The slope of cap tanh(s / cap), from its result. A masked score, at -infinity, gets 0.
HWY_INLINE Bundle slope_of_cap(const Bundle& capped, float cap) {
  return each([](Vec t) TAPEFORMER_INLINED { return hn::Max(splat(0), splat(1) - t * t); },
              capped * splat(1 / cap));
}

// A query's probabilities are e^(score - largest) / total.
struct TileScales {
  float largest[kTile], totals[kTile];
};

// Replaces the scores with e^(score - largest), as words for mix_keys.
template <bool kPairs, bool kRough>
HWY_NOINLINE TileScales weigh_scores(float* scores, int64_t keys) {
  // A query that sees no key keeps the lowest finite score, so its weights are 0 and not NaN.
  const Vec lowest = splat(std::numeric_limits<float>::lowest());
  Bundle most = {{lowest, lowest, lowest, lowest}};
  for (int64_t key = 0; key < keys; key += 2) {
    most = each([](Vec a, Vec b) TAPEFORMER_INLINED { return hn::Max(a, b); }, most,
                Chunks{key * kTile}.load(scores));
  }
  TileScales scales;
  hn::StoreU(hn::Max(most.parts[0], most.parts[2]), Floats(), scales.largest);
  hn::StoreU(hn::Max(most.parts[1], most.parts[3]), Floats(), scales.largest + kLanes);
  const Bundle shifts = for_both_keys(scales.largest);
  Vec low = splat(0);
  Vec high = splat(0);
  for (int64_t key = 0; key < keys; key += 2) {
    const Bundle weight = weights_of<kRough>(Chunks{key * kTile}.load(scores), shifts);
    store_across_keys<kPairs>(weight, key, scores);
    low = low + weight.parts[0] + weight.parts[2];
    high = high + weight.parts[1] + weight.parts[3];
  }
  hn::StoreU(hn::IfThenElse(low == splat(0), splat(1), low), Floats(), scales.totals);
  hn::StoreU(hn::IfThenElse(high == splat(0), splat(1), high), Floats(), scales.totals + kLanes);
  return scales;
}

// On entry the first two hold the scores S and the gradient dP of the probabilities.
struct ScoreGradients {
  float* probabilities;  // P = e^(S - log sum), for mix_queries
  float* along;          // dS = P (dP - dot), for mix_queries
  float* across;         // dS, for mix_keys. In f32 that is the same, and this is `along`
};

template <bool kPairs, bool kRough>
HWY_NOINLINE void differentiate_scores(const ScoreGradients out, int64_t keys,
                                       const float* log_sums, const float* dots, float cap) {
  const Bundle shifts = for_both_keys(log_sums);
  for (int64_t key = 0; key < keys; key += 2) {
    const Chunks at{key * kTile};
    const Bundle scores = at.load(out.probabilities);
    const Bundle probability = weights_of<kRough>(scores, shifts);
    Bundle dscore = probability * (at.load(out.along) - for_both_keys(dots));
    if (cap > 0) dscore = dscore * slope_of_cap(scores, cap);
    store_along_queries<kPairs>(probability, key, out.probabilities);
    store_along_queries<kPairs>(dscore, key, out.along);
    if (kPairs) store_across_keys<kPairs>(dscore, key, out.across);
  }
}

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
