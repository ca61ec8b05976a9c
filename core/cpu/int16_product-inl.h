// A matrix product in integers, of f32 operands and to an f32 result.

#if defined(TAPEFORMER_INT16_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_INT16_PRODUCT_INL_H
#undef TAPEFORMER_INT16_PRODUCT_INL_H
#else
#define TAPEFORMER_INT16_PRODUCT_INL_H
#endif

#include <hwy/aligned_allocator.h>

#include "core/cpu/int16_rounding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

#if TAPEFORMER_AVX512 || HWY_TARGET == HWY_AVX2
namespace int16 {

constexpr int64_t kStrip = TAPEFORMER_AVX512 ? 6 : 3;  // rows of a tile
constexpr int64_t kPanel = 4 * kLanes;                 // and its columns
constexpr int64_t kDepth = 3 * kRun;                   // packed at a time
constexpr int64_t kBlockWords = 64 << 10;              // of b, in L2 cache
constexpr int64_t kGroup = 3 * kLanes;    // rows of a transposed a that lie side by side
constexpr int64_t kBand = 192;            // rows of a that are packed at a time
constexpr int64_t kMostRows = 6 * kBand;  // and that are kept for the next block of b

// Highway 1.0 lacks VNNI. And left alone, g++ reorders integer additions and runs out of registers.
// Unless `kHeld`, b stays in memory, and the multiplication reads it from there.
template <bool kVnni, bool kHeld>
HWY_INLINE Register add_products(Register a, const Register& b, Register sum) {
  Register products;
  if constexpr (kVnni && TAPEFORMER_AVX512) {  // NOLINT(bugprone-branch-clone): the asm differs
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (kVnni && kHeld) {
    asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  } else if constexpr (kVnni) {
    asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "m"(b));
  } else if constexpr (kHeld) {
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(products)
                 : "v"(a), "v"(b));
  } else {
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                 : "+x"(sum), "=&x"(products)
                 : "x"(a), "m"(b));
  }
  return sum;
}

// Some rows of a by a panel of b, over one run.
struct Tile {
  const float* a;
  int64_t a_row_step, a_depth_step;
  const float* b;
  int64_t words;  // without the scale
  float* c;
  int64_t c_stride;
  const float* start;  // what the products are added to: c itself, a bias or zeros
  int64_t start_stride;

  Tile moved(int64_t rows, int64_t columns) const {
    Tile tile = *this;
    tile.a += rows * a_row_step;
    tile.b += columns;
    tile.c += rows * c_stride + columns;
    tile.start += rows * start_stride + columns;
    return tile;
  }
};

template <int kVectors, bool kVnni>
HWY_INLINE void multiply_strip(const Tile& tile) {
  constexpr int kSums = kStrip * kVectors;
  const float* a = tile.a;
  const auto* b = reinterpret_cast<const Register*>(tile.b);
  Register sums[kSums];
#pragma GCC unroll 24
  for (int i = 0; i < kSums; ++i) sums[i] = Register{};
  const auto add_word = [&]() TAPEFORMER_INLINED {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) {
      const Register word = splat(a[i / kVectors * tile.a_row_step]).raw;
      const int j = i % kVectors;
      // AVX2's 16 registers have room for two pieces of b.
      sums[i] = j < 2 || TAPEFORMER_AVX512 ? add_products<kVnni, true>(word, b[j], sums[i])
                                           : add_products<kVnni, false>(word, b[j], sums[i]);
    }
    a += tile.a_depth_step;
    b += kPanel / kLanes;
  };
  int64_t left = tile.words;
  do {
    add_word();
    add_word();
    add_word();
    add_word();
  } while ((left -= 4) > 0);
  // Through memory, so that what follows takes none of the loop's registers.
  HWY_ALIGN Register totals[kSums];
#pragma GCC unroll 24
  for (int i = 0; i < kSums; ++i) totals[i] = sums[i];
  asm volatile("" : "+m"(totals));
  Vec column_scales[kVectors];
#pragma GCC unroll 4
  for (int j = 0; j < kVectors; ++j) column_scales[j] = Vec{b[j]};
#pragma GCC unroll 6
  for (int64_t row = 0; row < kStrip; ++row) {
    const Vec row_scale = splat(a[row * tile.a_row_step]);
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      const Chunk<true> at{j * kLanes, kLanes};
      const Vec sum = hn::ConvertTo(Floats(), hn::BitCast(Ints(), Vec{totals[row * kVectors + j]}));
      at.store(
          mul_add(sum * row_scale, column_scales[j], at.load(tile.start + row * tile.start_stride)),
          tile.c + row * tile.c_stride);
    }
  }
}

// `rows` is a multiple of kStrip.
template <int kVectors, bool kVnni, bool kTransposed>
HWY_NOINLINE void multiply_strips(const Tile& first, int64_t rows) {
  Tile tile = first;
  if (kTransposed) tile.a_row_step = 1;
  tile.a_depth_step = kTransposed ? kGroup : 1;
  for (; rows > 0; rows -= kStrip, tile = tile.moved(kStrip, 0)) {
#pragma GCC unroll 6
    for (int64_t i = 0; i < kStrip; ++i) {
      for (int64_t j = kVectors * kLanes - 1; j >= 0; j -= 16)
        __builtin_prefetch(tile.c + i * tile.c_stride + j, 1);
    }
    multiply_strip<kVectors, kVnni>(tile);
  }
}

// Rows or columns that are left over go through a whole tile, whose other sums are dropped.
template <bool kVnni, bool kTransposed>
HWY_NOINLINE void multiply_part(const Tile& part, int64_t rows, int64_t columns) {
  HWY_ALIGN static constexpr float kZeros[kPanel] = {};
  HWY_ALIGN float sums[kGroup * kPanel];
  Tile tile = part;
  tile.start = kZeros;
  tile.start_stride = 0;
  tile.c = sums;
  tile.c_stride = kPanel;
  (columns > kPanel / 2 ? multiply_strips<4, kVnni, kTransposed>
                        : multiply_strips<2, kVnni, kTransposed>)(tile, round_up(rows, kStrip));
  for (int64_t i = 0; i < rows; ++i) {
    for_chunks(columns, [&](auto at) HWY_ATTR {
      at.store(at.load(sums + i * kPanel) + at.load(part.start + i * part.start_stride),
               part.c + i * part.c_stride);
    });
  }
}

// Up to a group of rows by one panel. Both stay in L1 cache meanwhile.
template <bool kVnni, bool kTransposed>
void multiply_panel(const Tile& tile, int64_t rows, int64_t columns) {
  const int64_t whole = columns == kPanel ? rows / kStrip * kStrip : 0;
  multiply_strips<4, kVnni, kTransposed>(tile, whole);
  if (whole < rows) multiply_part<kVnni, kTransposed>(tile.moved(whole, 0), rows - whole, columns);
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
  static constexpr float kZeros[kPanel] = {};
  const bool transposed = job.call.transpose_a;
  const bool vnni = has_vnni(TAPEFORMER_AVX512);
  const auto multiply = transposed
                            ? (vnni ? multiply_panel<true, true> : multiply_panel<false, true>)
                            : (vnni ? multiply_panel<true, false> : multiply_panel<false, false>);
  const int64_t words = words_in(depth.size());
  Tile tile{.a_row_step = transposed ? 1 : row_words_in(depth.size()),
            .a_depth_step = transposed ? kGroup : 1,
            .c_stride = job.call.n};
  for (int64_t i = 0; i < rows.size(); i += kGroup) {
    for (int64_t k = 0; k < depth.size(); k += kRun) {
      const bool add = job.c.add || depth.begin + k > job.depth.begin;
      tile.a = a + i * (transposed ? words : tile.a_row_step) + words_in(k) * tile.a_depth_step;
      tile.words = value_words_in(std::min(kRun, depth.size() - k));
      tile.start_stride = add ? job.call.n : 0;
      for (int64_t j = 0; j < columns.size(); j += kPanel) {
        tile.b = b + j * words + words_in(k) * kPanel;
        tile.c = reinterpret_cast<float*>(job.c.data) + (rows.begin + i) * job.call.n +
                 columns.begin + j;
        tile.start = add ? tile.c : job.bias != nullptr ? job.bias + columns.begin + j : kZeros;
        multiply(tile, std::min(kGroup, rows.size() - i), std::min(kPanel, columns.size() - j));
      }
    }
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
