// A matrix product in integers, of f32 operands and to an f32 result. Each run of 256 values along
// the depth is rounded to 12 bits as it is packed, with a scale of its own, so that a run's sum
// cannot overflow int32. A word holds two neighbours along the depth, and the run's last word is
// its scale. A run with a value that is not finite gets such a scale, and so passes that on.

#if defined(TAPEFORMER_INT16_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_INT16_PRODUCT_INL_H
#undef TAPEFORMER_INT16_PRODUCT_INL_H
#else
#define TAPEFORMER_INT16_PRODUCT_INL_H
#endif

#include <hwy/aligned_allocator.h>

#include "core/cpu/matmul_job-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

#if TAPEFORMER_AVX512 || HWY_TARGET == HWY_AVX2
namespace int16 {

using Ints = hn::RebindToSigned<Floats>;
using IntVec = hn::Vec<Ints>;

constexpr float kLargest = 2047;
constexpr int64_t kRun = 256;
constexpr int64_t kDepth = 3 * kRun;       // packed at a time
constexpr int64_t kBlockWords = 64 << 10;  // of b, in L2 cache
constexpr int64_t kGroup = 3 * kLanes;     // rows of a transposed a that lie side by side
constexpr int64_t kBand = 192;             // rows of a that are packed at a time
constexpr int64_t kMostRows = 6 * kBand;   // and that are kept for the next block of b
constexpr int64_t kMostColumns = 1024;

constexpr int64_t words_in(int64_t depth) { return (depth + 1) / 2 + (depth + kRun - 1) / kRun; }
// With room for a whole vector past the end.
constexpr int64_t row_words_in(int64_t depth) { return (words_in(depth) / kLanes + 2) * kLanes; }

// As integers, magnitudes keep their order, and NaN comes above infinity.
HWY_INLINE IntVec magnitude(Vec v) { return hn::BitCast(Ints(), hn::Abs(v)); }
// Where the search for the largest starts, so that its reciprocal is finite.
HWY_INLINE IntVec least_magnitude() { return magnitude(splat(0x1p-110F)); }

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

// Each word pairs a lane of `first` with the same lane of `second`, times `gain` and rounded.
HWY_INLINE Vec round_across(Vec first, Vec second, Vec gain) {
  const auto rounded = [&](Vec v) HWY_ATTR {  // the addition leaves the integer in the lowest bits
    return hn::BitCast(Words(), hn::MulAdd(v, gain, splat(0x1.8p23F)));
  };
  return hn::BitCast(Floats(), hn::Or(hn::And(rounded(first), hn::Set(Words(), 0xFFFF)),
                                      hn::ShiftLeft<16>(rounded(second))));
}

// From [rows, depth] into [rows, row_words_in(depth)]. Several rows go together, to hide the
// latency of finding each one's scale.
HWY_NOINLINE inline void pack_rows(const float* from, int64_t stride, int64_t rows, int64_t depth,
                                   float* to) {
  const int64_t step = row_words_in(depth);
  for (int64_t top = 0; top < rows; top += kLanes) {
    const int64_t count = std::min(kLanes, rows - top);
    for (int64_t k = 0; k < depth; k += kRun) {
      const int64_t length = std::min(kRun, depth - k);
      int32_t largest[kLanes] = {};
      for (int64_t i = 0; i < count; ++i) {
        const float* row = from + (top + i) * stride + k;
        IntVec most = least_magnitude();
        int64_t j = 0;
        for (; j + 2 * kLanes <= length; j += 2 * kLanes) {
          const Chunk<true> at{j, kLanes};
          most = hn::Max(most, hn::Max(magnitude(at.load(row)), magnitude(at.load(row + kLanes))));
          for (int64_t line = 0; line < 2 * kLanes; line += 16)
            prefetch(row + kLanes * stride + j + line);
        }
        for_chunks(length - j,
                   [&](auto at) HWY_ATTR { most = hn::Max(most, magnitude(at.load(row + j))); });
        largest[i] = hn::GetLane(hn::MaxOfLanes(Ints(), most));
      }
      for (int64_t i = 0; i < count; ++i) {
        const float* row = from + (top + i) * stride + k;
        float* words = to + (top + i) * step + words_in(k);
        const Vec gain = splat(kLargest / std::bit_cast<float>(largest[i]));
        int64_t j = 0;
        for (; j + 2 * kLanes <= length; j += 2 * kLanes) {
          const Chunk<true> at{j, kLanes};
          hn::StoreU(round_along(gain * at.load(row), gain * at.load(row + kLanes)), Floats(),
                     words + j / 2);
        }
        for_chunks(length - j, [&](auto at) HWY_ATTR {
          hn::StoreU(round_along(gain * at.load(row + j), splat(0)), Floats(),
                     words + (j + at.index) / 2);
        });
        words[(length + 1) / 2] = std::bit_cast<float>(largest[i]) * (1 / kLargest);
      }
    }
  }
}

// From [depth, columns] into groups of [words_in(depth), kWidth].
template <int64_t kWidth>
HWY_NOINLINE void pack_columns(const float* from, int64_t stride, int64_t columns, int64_t depth,
                               float* to) {
  const int64_t group_words = words_in(depth) * kWidth;
  // Calls body(chunk, where its words go) along one row of words.
  const auto for_places = [&](float* words, const auto& body) HWY_ATTR
      __attribute__((always_inline)) {
    int64_t j = 0;
    for (; j + kWidth <= columns; j += kWidth, words += group_words) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kWidth; i += kLanes) body(Chunk<true>{j + i, kLanes}, words + i);
    }
    for_chunks(columns - j, [&](auto at) HWY_ATTR {
      body(decltype(at){j + at.index, at.count}, words + at.index);
    });
  };
  HWY_ALIGN float gains[kMostColumns];
  for (int64_t done = 0; done < depth; done += kRun, from += kRun * stride) {
    const int64_t length = std::min(kRun, depth - done);
    const auto row = [&](int64_t k) { return from + std::min(k, length - 1) * stride; };
    std::fill_n(gains, round_up(columns, kLanes), 0.0F);
    for (int64_t k = 0; k < length; k += 4) {
      const float* rows[] = {row(k), row(k + 1), row(k + 2), row(k + 3)};
      for_chunks(columns, [&](auto at) HWY_ATTR {
        IntVec most = hn::BitCast(Ints(), hn::Load(Floats(), gains + at.index));
#pragma GCC unroll 4
        for (const float* values : rows) {
          most = hn::Max(most, magnitude(at.load(values)));
          __builtin_prefetch(values + 8 * stride + at.index);
        }
        hn::Store(hn::BitCast(Floats(), most), Floats(), gains + at.index);
      });
    }
    float* words = to + words_in(done) * kWidth;
    for_places(words + (length + 1) / 2 * kWidth, [&](auto at, float* scales) HWY_ATTR {
      const Vec largest =
          hn::BitCast(Floats(), hn::Max(magnitude(at.load(gains)), least_magnitude()));
      hn::Store(largest * splat(1 / kLargest), Floats(), scales);
      hn::Store(splat(kLargest) / largest, Floats(), gains + at.index);
    });
    for (int64_t k = 0; k < length; k += 2, words += kWidth) {
      const float* first = row(k);
      const float* second = k + 1 < length ? first + stride : nullptr;
      for_places(words, [&](auto at, float* place) HWY_ATTR {
        hn::Store(round_across(at.load(first), second != nullptr ? at.load(second) : splat(0),
                               hn::Load(Floats(), gains + at.index)),
                  Floats(), place);
      });
    }
  }
}

// Highway 1.0 lacks VNNI. And left alone, g++ reorders integer additions and runs out of registers,
// as it also does if these are Highway's structs.
using Register = float __attribute__((vector_size(kLanes * sizeof(float))));

template <bool kVnni>
HWY_INLINE Register add_products(Register a, Register b, Register sum) {
  if constexpr (kVnni && TAPEFORMER_AVX512) {  // NOLINT(bugprone-branch-clone): the asm differs
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (kVnni) {
    asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  } else {
    Register products;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(products)
                 : "v"(a), "v"(b));
  }
  return sum;
}

// c[kStrip, kVectors] (+)= a strip by a panel.
struct Tile {
  const float* a;
  int64_t a_row_step, a_depth_step;
  const float* b;
  int64_t depth;
  float* c;
  int64_t c_stride;
  const float* start;  // what the products are added to: c itself, a bias or zeros
  int64_t start_stride;
};

template <int kVectors, bool kVnni>
HWY_NOINLINE void multiply_tile(const Tile& tile) {
  constexpr int kSums = kStrip * kVectors;
  const float* a = tile.a;
  const float* b = tile.b;
  const int64_t row_step = tile.a_row_step;
  const int64_t depth_step = tile.a_depth_step;
  for (int64_t done = 0; done < tile.depth; done += kRun, a += depth_step, b += kPanel) {
    Register sums[kSums];
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) sums[i] = Register{};
    int64_t words = (std::min(kRun, tile.depth - done) + 1) / 2;
    do {
#pragma GCC unroll 24
      for (int i = 0; i < kSums; ++i) {
        sums[i] = add_products<kVnni>(splat(a[i / kVectors * row_step]).raw,
                                      hn::Load(Floats(), b + i % kVectors * kLanes).raw, sums[i]);
      }
      __builtin_prefetch(b + 8 * kPanel);
      a += depth_step;
      b += kPanel;
    } while (--words > 0);
    HWY_ALIGN Register
        totals[kSums];  // in memory, so that what follows takes none of the loop's registers
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) totals[i] = sums[i];
    asm volatile("" : "+m"(totals));
    float* const c = tile.c;
    const int64_t stride = tile.c_stride;
    const float* const start = done == 0 ? tile.start : c;
    const int64_t start_stride = done == 0 ? tile.start_stride : stride;
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) {
      const int64_t row = i / kVectors;
      const Chunk<true> at{i % kVectors * kLanes, kLanes};
      const Vec sum = hn::ConvertTo(Floats(), hn::BitCast(Ints(), Vec{totals[i]}));
      at.store(hn::MulAdd(sum * splat(a[row * row_step]), at.load(b),
                          at.load(start + row * start_stride)),
               c + row * stride);
    }
  }
}

// A tile with fewer rows or columns goes through a whole one, whose other sums are dropped.
template <bool kVnni>
HWY_NOINLINE void multiply_part(const Tile& part, int64_t rows, int64_t columns) {
  HWY_ALIGN static constexpr float kZeros[kPanel] = {};
  HWY_ALIGN float sums[kStrip * kPanel];
  Tile tile = part;
  tile.start = kZeros;
  tile.start_stride = 0;
  tile.c_stride = kPanel;
  const bool whole = columns == kPanel;
  for (int64_t j = 0; j < columns; j += whole ? kPanel : kLanes) {
    tile.b = part.b + j;
    tile.c = sums + j;
    whole ? multiply_tile<kWidestBlock, kVnni>(tile) : multiply_tile<1, kVnni>(tile);
  }
  for (int64_t i = 0; i < rows; ++i) {
    for_chunks(columns, [&](auto at) HWY_ATTR {
      at.store(at.load(sums + i * kPanel) + at.load(part.start + i * part.start_stride),
               part.c + i * part.c_stride);
    });
  }
}

template <bool kVnni>
void multiply_strip(Tile tile, int64_t rows, int64_t columns) {
  const int64_t panel_words = words_in(tile.depth) * kPanel;
  for (; columns > 0;
       columns -= kPanel, tile.b += panel_words, tile.c += kPanel, tile.start += kPanel) {
    if (rows < kStrip || columns < kPanel) {
      multiply_part<kVnni>(tile, rows, std::min(kPanel, columns));
      continue;
    }
    for (int64_t i = 0; i < kStrip; ++i) {
      for (int64_t j = kPanel - 1; j >= 0; j -= 16)
        __builtin_prefetch(tile.c + i * tile.c_stride + j, 1);
    }
    multiply_tile<kWidestBlock, kVnni>(tile);
  }
}

// Where a thread packs its operands.
struct Scratch {
  static constexpr int64_t kRowWords = row_words_in(kDepth);
  hwy::AlignedFreeUniquePtr<float[]> memory =
      hwy::AllocateAligned<float>(kBlockWords + (kPanel + kMostRows) * kRowWords);
  float* b = memory.get();
  float* rows_of_b = b + kBlockWords;
  float* a = rows_of_b + kPanel * kRowWords;
};

// Into panels of [words_in(depth), kPanel].
inline void pack_b(const Job& job, Span depth, Span columns, const Scratch& scratch) {
  const kernel::Matmul& call = job.call;
  if (!call.transpose_b) {
    return pack_columns<kPanel>(words_at(job.b) + depth.begin * call.n + columns.begin, call.n,
                                columns.size(), depth.size(), scratch.b);
  }
  const int64_t words = words_in(depth.size());
  for (int64_t j = 0; j < columns.size(); j += kPanel) {
    const int64_t count = std::min(kPanel, columns.size() - j);
    pack_rows(words_at(job.b) + (columns.begin + j) * call.k + depth.begin, call.k, count,
              depth.size(), scratch.rows_of_b);
    transpose(scratch.rows_of_b, row_words_in(depth.size()), count, words, scratch.b + j * words,
              kPanel);
  }
}

inline void pack_a(const Job& job, Span depth, Span rows, float* to) {
  const kernel::Matmul& call = job.call;
  const float* a = words_at(job.a);
  if (call.transpose_a) {
    return pack_columns<kGroup>(a + depth.begin * call.m + rows.begin, call.m, rows.size(),
                                depth.size(), to);
  }
  pack_rows(a + rows.begin * call.k + depth.begin, call.k, rows.size(), depth.size(), to);
}

// Packed rows of a by a packed block of b.
inline void multiply_band(const Job& job, Span depth, Span rows, Span columns, const float* a,
                          const float* b) {
  static constexpr float kZeros[kMostColumns] = {};
  const bool transposed = job.call.transpose_a;
  const bool first = depth.begin == job.depth.begin;
  const float* bias = first && job.bias != nullptr ? job.bias + columns.begin : nullptr;
  const bool add = job.c.add || !first;
  const auto multiply = has_vnni(TAPEFORMER_AVX512) ? multiply_strip<true> : multiply_strip<false>;
  Tile tile{.a_row_step = transposed ? 1 : row_words_in(depth.size()),
            .a_depth_step = transposed ? kGroup : 1,
            .b = b,
            .depth = depth.size(),
            .c_stride = job.call.n,
            .start_stride = add ? job.call.n : 0};
  for (int64_t i = 0; i < rows.size(); i += kStrip) {
    const int64_t count = std::min(kStrip, rows.size() - i);
    tile.a = a + (transposed ? i / kGroup * kGroup * words_in(tile.depth) + i % kGroup
                             : i * tile.a_row_step);
    tile.c = reinterpret_cast<float*>(job.c.data) + (rows.begin + i) * job.call.n + columns.begin;
    tile.start = add ? tile.c : bias != nullptr ? bias : kZeros;
    multiply(tile, count, columns.size());
  }
}

// The result is not both added to and given a bias.
inline void run(const Job& job) {
  thread_local const Scratch scratch;
  for_parts(job.depth, kDepth, kRun, [&](Span depth) HWY_ATTR {
    const int64_t most_columns = std::min(kMostColumns, kBlockWords / words_in(depth.size()));
    const bool keeps_a = job.columns.size() > most_columns / kPanel * kPanel;
    const int64_t band_rows = job.call.transpose_a ? kBand : kGroup;
    for_parts(
        job.rows, keeps_a ? kMostRows : job.rows.size() + kGroup, kGroup, [&](Span rows) HWY_ATTR {
          for_parts(job.columns, most_columns, kPanel, [&](Span columns) HWY_ATTR {
            pack_b(job, depth, columns, scratch);
            for_parts(rows, band_rows, kGroup, [&](Span band) HWY_ATTR {
              float* a =
                  scratch.a + (keeps_a ? band.begin - rows.begin : 0) * row_words_in(depth.size());
              if (columns.begin == job.columns.begin) pack_a(job, depth, band, a);
              multiply_band(job, depth, band, columns, a, scratch.b);
            });
          });
        });
  });
}

// Rounding an operand costs about as much as multiplying it by a few dozen rows.
inline bool repays(const kernel::Matmul& call) {
  constexpr int64_t kLeastSide = 48;
  return call.int16 && call.batch > 0 && call.a.dtype() == DType::kF32 &&
         call.out.tensor.dtype() == DType::kF32 && !(call.bias && call.out.add) &&
         std::min({call.m, call.n, call.k}) >= kLeastSide;
}

}  // namespace int16
#endif

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
