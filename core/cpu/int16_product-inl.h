// A matrix product in integers, of f32 operands and to an f32 result.

#if defined(TAPEFORMER_INT16_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_INT16_PRODUCT_INL_H
#undef TAPEFORMER_INT16_PRODUCT_INL_H
#else
#define TAPEFORMER_INT16_PRODUCT_INL_H
#endif

#include <hwy/aligned_allocator.h>

#include "core/cpu/int16_sums-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

#if TAPEFORMER_AVX512 || HWY_TARGET == HWY_AVX2
namespace int16 {

constexpr int64_t kStrip = TAPEFORMER_AVX512 ? 6 : 3;  // rows whose sums are in registers at once
constexpr int64_t kPanel = 4 * kLanes;                 // columns of b that lie side by side
constexpr int64_t kGroup = 3 * kLanes;                 // and rows of a transposed a
constexpr int64_t kDepth = 3 * kRun;                   // packed at a time
constexpr int64_t kBlockWords = 64 << 10;              // of b, in L2 cache
constexpr int64_t kBand = 192;                         // rows of a that are packed at a time
constexpr int64_t kMostRows = 6 * kBand;               // and that are kept for the next block of b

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
HWY_INLINE void multiply_tile(const Tile& tile) {
  Operands<kStrip> operands(tile.a, tile.a_row_step, tile.a_depth_step, tile.b, kPanel);
  const auto sums = sum_products<kVectors, kVnni>(operands, tile.words);
  Vec column_scales[kVectors];
#pragma GCC unroll 4
  for (int j = 0; j < kVectors; ++j) column_scales[j] = Vec{operands.words_of_columns(j)};
  const float* start = opaque(tile.start);
  float* c = opaque(tile.c);
#pragma GCC unroll 6
  for (int64_t row = 0; row < kStrip; ++row) {
    const Vec row_scale = operands.word_of_row(row);
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      const Chunk<true> at{j * kLanes, kLanes};
      at.store(mul_add(sums.in_f32(row, j) * row_scale, column_scales[j], at.load(start)), c);
    }
    start = opaque(start + tile.start_stride);
    c = opaque(c + tile.c_stride);
  }
}

// `rows` is a multiple of kStrip.
template <int kVectors, bool kVnni, bool kTransposed>
HWY_NOINLINE void multiply_strips(const Tile& first, int64_t rows) {
  Tile tile = first;
  if (kTransposed) tile.a_row_step = 1;
  tile.a_depth_step = kTransposed ? kGroup : 1;
  for (; rows > 0; rows -= kStrip, tile = tile.moved(kStrip, 0)) {
    const float* c = tile.c;
#pragma GCC unroll 6
    for (int64_t i = 0; i < kStrip; ++i, c = opaque(c + tile.c_stride)) {
      for (int64_t j = kVectors * kLanes - 1; j >= 0; j -= 16) __builtin_prefetch(c + j, 1);
    }
    multiply_tile<kVectors, kVnni>(tile);
  }
}

// Up to a group of rows by one panel. Both stay in L1 cache meanwhile. Rows or columns that are
// left over go through a whole tile, whose other sums are dropped.
template <bool kVnni, bool kTransposed>
void multiply_panel(const Tile& tile, int64_t rows, int64_t columns) {
  const auto multiply = columns > kPanel / 2 ? multiply_strips<4, kVnni, kTransposed>
                                             : multiply_strips<2, kVnni, kTransposed>;
  const int64_t whole = columns % (kPanel / 2) == 0 ? rows / kStrip * kStrip : 0;
  multiply(tile, whole);
  if (whole == rows) return;
  HWY_ALIGN float sums[kGroup * kPanel];
  const Tile rest = tile.moved(whole, 0);
  multiply(
      {rest.a, rest.a_row_step, rest.a_depth_step, rest.b, rest.words, sums, kPanel, kZeros, 0},
      round_up(rows - whole, kStrip));
  for (int64_t i = 0; i < rows - whole; ++i) {
    for_chunks(columns, [&](auto at) HWY_ATTR {
      at.store(at.load(sums + i * kPanel) + at.load(rest.start + i * rest.start_stride),
               rest.c + i * rest.c_stride);
    });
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

inline const Scratch& thread_scratch() {
  thread_local const Scratch scratch;
  return scratch;
}

// From an operand that is stored as [depth, stride].
template <int64_t kWidth>
void pack_side_by_side(const Cursor& from, int64_t stride, Span depth, Span lines,
                       const PackedLines& to) {
  for_parts(lines, kMostColumns, kWidth, [&](Span part) HWY_ATTR {
    pack_columns<kWidth>(
        words_at(from) + depth.begin * stride + part.begin, stride, part.size(), depth.size(),
        to.at(part.begin, words_in(depth.begin - to.first_depth), kWidth), to.line_words);
  });
}

inline void pack_b(const Job& job, Span depth, Span columns, const PackedLines& to) {
  const kernel::Matmul& call = job.call;
  job.count_packing(depth, columns);
  if (!call.transpose_b) return pack_side_by_side<kPanel>(job.b, call.n, depth, columns, to);
  float* const rows = thread_scratch().rows_of_b;
  for (int64_t j = columns.begin; j < columns.end; j += kPanel) {
    const int64_t count = std::min(kPanel, columns.end - j);
    for_parts(depth, kDepth, kRun, [&](Span part) HWY_ATTR {
      const int64_t step = row_words_in(part.size());
      pack_rows(words_at(job.b) + j * call.k + part.begin, call.k, count, part.size(), rows, step);
      transpose(rows, step, count, words_in(part.size()),
                to.at(j, words_in(part.begin - to.first_depth), kPanel), kPanel);
    });
  }
}

// Unless a is transposed, this takes all of the depth that `to` holds.
inline void pack_a(const Job& job, Span depth, Span rows, const PackedLines& to) {
  const kernel::Matmul& call = job.call;
  job.count_packing(depth, rows);
  if (call.transpose_a) return pack_side_by_side<kGroup>(job.a, call.m, depth, rows, to);
  pack_rows(words_at(job.a) + rows.begin * call.k + depth.begin, call.k, rows.size(), depth.size(),
            to.at(rows.begin, 0, 1), to.line_words);
}

// Whether only the part on and below the diagonal is multiplied. Another thread could not know when
// to copy it across.
inline bool takes_half(const Job& job) {
  const kernel::Matmul& call = job.call;
  return call.symmetric && job.rows.size() == call.m && job.columns.size() == call.n &&
         job.depth.size() == call.k && !job.c.add;
}

// Packed rows of a by a packed block of b.
inline void multiply_band(const Job& job, Span depth, Span rows, Span columns, const PackedLines& a,
                          const PackedLines& b) {
  const bool transposed = job.call.transpose_a;
  const bool vnni = has_vnni(TAPEFORMER_AVX512);
  const auto multiply = transposed
                            ? (vnni ? multiply_panel<true, true> : multiply_panel<false, true>)
                            : (vnni ? multiply_panel<true, false> : multiply_panel<false, false>);
  Tile tile{.a_row_step = transposed ? 1 : a.line_words,
            .a_depth_step = transposed ? kGroup : 1,
            .c_stride = job.call.n};
  for (int64_t i = rows.begin; i < rows.end; i += kGroup) {
    const int64_t count = std::min(kGroup, rows.end - i);
    const int64_t end =
        takes_half(job) ? std::min(columns.end, round_up(i + count, kPanel / 2)) : columns.end;
    WorkCount::add({count * std::max<int64_t>(0, end - columns.begin) * depth.size()});
    for (int64_t k = depth.begin; k < depth.end; k += kRun) {
      const bool add = job.c.add || k > job.depth.begin;
      tile.a = a.at(i, words_in(k - a.first_depth), tile.a_depth_step);
      tile.words = value_words_in(std::min(kRun, depth.end - k));
      tile.start_stride = add ? job.call.n : 0;
      for (int64_t j = columns.begin; j < end; j += kPanel) {
        tile.b = b.at(j, words_in(k - b.first_depth), kPanel);
        tile.c = reinterpret_cast<float*>(job.c.data) + i * job.call.n + j;
        tile.start = add ? tile.c : job.bias != nullptr ? job.bias + j : kZeros;
        multiply(tile, count, std::min(kPanel, end - j));
      }
    }
  }
}

inline void copy_across_diagonal(float* square, int64_t side) {
  for (int64_t top = kLanes; top < side; top += kLanes)
    transpose(square + top * side, side, std::min(kLanes, side - top), top, square + top, side);
}

// The result is not both added to and given a bias.
inline void run(const Job& job) {
  const Scratch& scratch = thread_scratch();
  WorkCount::add({.bytes = job.c.bytes(job.rows.size() * job.columns.size())});
  for_parts(job.depth, kDepth, kRun, [&](Span depth) HWY_ATTR {
    const int64_t words = words_in(depth.size()), row_words = row_words_in(depth.size());
    const int64_t most_columns = std::min(kMostColumns, kBlockWords / words);
    const bool keeps_a = job.columns.size() > most_columns / kPanel * kPanel;
    const int64_t band_rows = job.call.transpose_a ? kBand : kGroup;
    for_parts(job.rows, keeps_a ? kMostRows : job.rows.size() + kGroup, kGroup,
              [&](Span rows) HWY_ATTR {
                for_parts(job.columns, most_columns, kPanel, [&](Span columns) HWY_ATTR {
                  PackedLines b = job.shared_b;
                  if (!b)
                    pack_b(job, depth, columns, b = {scratch.b, columns.begin, depth.begin, words});
                  for_parts(rows, band_rows, kGroup, [&](Span band) HWY_ATTR {
                    PackedLines a = job.shared_a;
                    if (!a) {
                      a = {scratch.a, keeps_a ? rows.begin : band.begin, depth.begin, row_words};
                      if (columns.begin == job.columns.begin) pack_a(job, depth, band, a);
                    }
                    multiply_band(job, depth, band, columns, a, b);
                  });
                });
              });
  });
  if (takes_half(job)) copy_across_diagonal(reinterpret_cast<float*>(job.c.data), job.call.n);
}

inline int64_t line_words(const Job& /*job*/, Span depth) { return row_words_in(depth.size()); }

constexpr Method kMethod = {kGroup, kPanel, true, line_words, pack_a, pack_b, run};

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
