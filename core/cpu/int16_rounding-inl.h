// Packs the f32 operands of a product in integers. Each run of 256 values along the depth is
// rounded to 12 bits, with a scale of its own, so that a run's sum cannot overflow int32. A word
// holds two neighbours along the depth, and the run's last word is its scale. A run with a value
// that is not finite gets such a scale, and so passes that on.

#if defined(TAPEFORMER_INT16_ROUNDING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_INT16_ROUNDING_INL_H
#undef TAPEFORMER_INT16_ROUNDING_INL_H
#else
#define TAPEFORMER_INT16_ROUNDING_INL_H
#endif

#include "core/cpu/matmul_job-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

#if TAPEFORMER_AVX512 || HWY_TARGET == HWY_AVX2
namespace int16 {

constexpr float kLargest = 2047;
constexpr float kLeastMagnitude = 0x1p-110F;  // that a scale is made for; its reciprocal is finite
constexpr int64_t kRun = kDepthUnit;
constexpr int64_t kMostColumns = 1024;  // that are packed at a time

HWY_ALIGN inline constexpr float kZeros[kMostColumns] = {};

// Products take four words at a time, so zeros complete the last four.
constexpr int64_t value_words_in(int64_t depth) { return (depth + 7) / 8 * 4; }
constexpr int64_t words_in(int64_t depth) {
  return value_words_in(depth) + (depth + kRun - 1) / kRun;
}
// With room for a whole vector past the end.
constexpr int64_t row_words_in(int64_t depth) { return (words_in(depth) / kLanes + 2) * kLanes; }

// Of two magnitudes. As integers they keep their order, and NaN comes above infinity.
HWY_INLINE Vec larger(Vec a, Vec b) {
  return hn::BitCast(Floats(), hn::Max(hn::BitCast(Ints(), a), hn::BitCast(Ints(), b)));
}

// Rounds both vectors, one after the other, so that each word pairs neighbouring lanes.
HWY_INLINE Vec round_along(Vec first, Vec second) {
#if TAPEFORMER_AVX512
  const __m512i mixed = _mm512_packs_epi32(_mm512_maskz_cvtps_epi32(-1, first.raw),
                                           _mm512_maskz_cvtps_epi32(-1, second.raw));
  const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
  return Vec{_mm512_castsi512_ps(_mm512_maskz_permutexvar_epi64(-1, order, mixed))};
#else
  const __m256i mixed =
      _mm256_packs_epi32(_mm256_cvtps_epi32(first.raw), _mm256_cvtps_epi32(second.raw));
  return Vec{_mm256_castsi256_ps(_mm256_permute4x64_epi64(mixed, 0xD8))};
#endif
}

HWY_INLINE void store_rounded(Vec v, float* words) {
  hn::StoreU(round_along(v, splat(0)), Floats(), words);
}
HWY_INLINE void store_rounded(const Bundle& v, float* words) {
  hn::StoreU(round_along(v.parts[0], v.parts[1]), Floats(), words);
  hn::StoreU(round_along(v.parts[2], v.parts[3]), Floats(), words + kLanes);
}

// Each word pairs a lane of `first` with the same lane of `second`, times `gain` and rounded.
HWY_INLINE Vec round_across(Vec first, Vec second, Vec gain) {
  const auto rounded = [&](Vec v) HWY_ATTR {  // the addition leaves the integer in the lowest bits
    return hn::BitCast(Words(), hn::MulAdd(v, gain, splat(0x1.8p23F)));
  };
  const hn::Repartition<uint16_t, Floats> halves;
  return hn::BitCast(Floats(), hn::OddEven(hn::BitCast(halves, hn::ShiftLeft<16>(rounded(second))),
                                           hn::BitCast(halves, rounded(first))));
}

// From [rows, depth] into [rows, step], where the step is at least row_words_in(depth). Several
// rows go together, to hide the latency of finding each one's scale.
HWY_NOINLINE inline void pack_rows(const float* from, int64_t stride, int64_t rows, int64_t depth,
                                   float* to, int64_t step) {
  for (int64_t top = 0; top < rows; top += kLanes) {
    const int64_t count = std::min(kLanes, rows - top);
    for (int64_t k = 0; k < depth; k += kRun) {
      const int64_t length = std::min(kRun, depth - k);
      Square magnitudes;
      for (int64_t i = 0; i < kLanes; ++i) {
        const float* row = from + (top + i) * stride + k;
        Vec most = splat(kLeastMagnitude);
        for_bundles(i < count ? length : 0, [&](auto at) TAPEFORMER_INLINED {
          in_order([&](Vec v) TAPEFORMER_INLINED { most = larger(most, hn::Abs(v)); },
                   at.load(row));
          for (int64_t line = 0; line < kBundle * kLanes; line += 16)
            prefetch(row + kLanes * stride + at.index + line);
        });
        magnitudes.rows[i] = most;
      }
      const Vec largest =
          magnitudes.reduce([](Vec a, Vec b) TAPEFORMER_INLINED { return larger(a, b); });
      float gains[kLanes];
      float scales[kLanes];
      hn::StoreU(splat(kLargest) / largest, Floats(), gains);
      hn::StoreU(largest * splat(1 / kLargest), Floats(), scales);
      for (int64_t i = 0; i < count; ++i) {
        const float* row = from + (top + i) * stride + k;
        float* words = to + (top + i) * step + words_in(k);
        for_bundles(length, [&](auto at) TAPEFORMER_INLINED {
          store_rounded(splat(gains[i]) * at.load(row), words + at.index / 2);
        });
        words[value_words_in(length)] = scales[i];
      }
    }
  }
}

// From [depth, columns] into groups of [line_words, kWidth].
template <int64_t kWidth>
HWY_NOINLINE void pack_columns(const float* from, int64_t stride, int64_t columns, int64_t depth,
                               float* to, int64_t line_words) {
  const int64_t group_words = line_words * kWidth;
  HWY_ALIGN float gains[kMostColumns];
  for (int64_t done = 0; done < depth; done += kRun, from += kRun * stride) {
    const int64_t length = std::min(kRun, depth - done);
    const auto row = [&](int64_t k) { return from + std::min(k, length - 1) * stride; };
    std::fill_n(gains, round_up(columns, kLanes), kLeastMagnitude);
    for (int64_t k = 0; k < length; k += 4) {
      const float* rows[] = {row(k), row(k + 1), row(k + 2), row(k + 3)};
      for_chunks(columns, [&](auto at) HWY_ATTR {
        Vec most = hn::Load(Floats(), gains + at.index);
#pragma GCC unroll 4
        for (const float* values : rows) {
          most = larger(most, hn::Abs(at.load(values)));
          __builtin_prefetch(values + 8 * stride + at.index);
        }
        hn::Store(most, Floats(), gains + at.index);
      });
    }
    float* words = to + words_in(done) * kWidth;
    for_places<kWidth>(columns, words + value_words_in(length) * kWidth, group_words,
                       [&](auto at, float* scales) HWY_ATTR {
                         const Vec largest = hn::Load(Floats(), gains + at.index);
                         hn::Store(largest * splat(1 / kLargest), Floats(), scales);
                         hn::Store(splat(kLargest) / largest, Floats(), gains + at.index);
                       });
    for (int64_t k = 0; k < 2 * value_words_in(length); k += 2, words += kWidth) {
      const float* first = k < length ? row(k) : kZeros;
      const float* second = k + 1 < length ? row(k + 1) : kZeros;
      for_places<kWidth>(
          columns, words, group_words, [&](auto at, float* place) TAPEFORMER_INLINED {
            hn::Store(
                round_across(at.load(first), at.load(second), hn::Load(Floats(), gains + at.index)),
                Floats(), place);
          });
    }
  }
}

}  // namespace int16
#endif

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
