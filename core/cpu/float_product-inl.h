// A blocked matrix product in f32, or in pairs of bf16. It packs only what it must.

#if defined(TAPEFORMER_FLOAT_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_FLOAT_PRODUCT_INL_H
#undef TAPEFORMER_FLOAT_PRODUCT_INL_H
#else
#define TAPEFORMER_FLOAT_PRODUCT_INL_H
#endif

#include <hwy/aligned_allocator.h>

#include <cstring>

#include "core/cpu/matmul_job-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

#if TAPEFORMER_OWN_PRODUCTS
namespace floats {

// A strip of a stays in L1 cache while the panels of one block of b stream past it from L2.
constexpr int64_t kStrip = 6;                      // rows
constexpr int64_t kPanel = kWidestBlock * kLanes;  // columns
constexpr int64_t kBlockWords = kWidestBlock * (24 << 10);
constexpr int64_t kDepth = 384;  // words
// Partial sums must not be rounded, so a bf16 result takes its whole depth at once.
constexpr int64_t kWholeDepth = kBlockWords / kPanel;
constexpr int64_t kBand = 8 * kStrip;  // rows packed at a time, so that whole cache lines are used
constexpr int64_t kScratchWords = kBlockWords + kBand * kWholeDepth;

// Where a thread packs its operands. It is not from the pool, which would lend it to a smaller
// activation between two products, and allocate another each time.
inline float* thread_scratch() {
  thread_local const auto scratch = hwy::AllocateAligned<float>(kScratchWords);
  return scratch.get();
}

// From [depth, columns] into groups of [words, kWidth], with zeros in the last vector past the last
// column.
template <int64_t kWidth, bool kPairs>
HWY_NOINLINE void pack_columns(Cursor from, int64_t stride, int64_t columns, int64_t depth,
                               float* to, int64_t line_words) {
  constexpr int64_t kPerWord = kPairs ? 2 : 1;
  from.bf16 = kPairs;  // for the compiler
  const int64_t group_words = line_words * kWidth;
  const int64_t ahead = from.bytes(16 * stride);
  for (int64_t k = 0; k < depth; k += kPerWord, to += kWidth, from = from + kPerWord * stride) {
    const Cursor second = kPairs && k + 1 < depth ? from + stride : Cursor();
    for_places<kWidth>(columns, to, group_words, [&](auto at, float* place) TAPEFORMER_INLINED {
      hn::Store(kPairs ? load_pairs(at, from, second) : at.load(from), Floats(), place);
      __builtin_prefetch(from.data + ahead + from.bytes(at.index));
      if (kPairs) __builtin_prefetch(from.data + ahead + from.bytes(stride + at.index));
    });
  }
}

inline float* place_in(const PackedLines& packed, const Job& job, Span depth, int64_t line,
                       int64_t width) {
  return packed.at(line, (depth.begin - packed.first_depth) / job.per_word, width);
}

// Into panels of [depth, kPanel].
inline void pack_b(const Job& job, Span depth, Span columns, const PackedLines& packed) {
  job.count_packing(depth, columns);
  float* to = place_in(packed, job, depth, columns.begin, kPanel);
  if (!job.call.transpose_b) {
    auto* pack = pack_columns<kPanel, false>;
    if (job.pairs) pack = pack_columns<kPanel, kKnowsPairs>;
    return pack(job.b + (depth.begin * job.call.n + columns.begin), job.call.n, columns.size(),
                depth.size(), to, packed.line_words);
  }
  const int64_t words = job.words(depth);
  const int64_t whole = columns.size() / kPanel * kPanel;
  if (whole < columns.size()) std::fill_n(to + whole * packed.line_words, kPanel * words, 0.0F);
  for (int64_t j = 0; j < columns.size(); j += kPanel) {
    transpose(words_at(job.b + ((columns.begin + j) * job.call.k + depth.begin)),
              job.call.k / job.per_word, std::min(kPanel, columns.size() - j), words,
              to + j * packed.line_words, kPanel);
  }
}

// A transposed a. Pairs go into [depth, kBand], and f32 into strips of [depth, kStrip], which suit
// the smaller caches of AVX2's processors.
inline void pack_a(const Job& job, Span depth, Span rows, const PackedLines& packed) {
  job.count_packing(depth, rows);
  const int64_t stride = job.call.m;
  const int64_t step = packed.line_words;
  const Cursor first = job.a + (depth.begin * stride + rows.begin);
  float* to = place_in(packed, job, depth, rows.begin, job.pairs ? kBand : kStrip);
  if (job.pairs)
    return pack_columns<kBand, kKnowsPairs>(first, stride, rows.size(), depth.size(), to, step);
  const int64_t whole = rows.size() / kStrip * kStrip;
  for (int64_t k = 0; k < depth.size(); ++k) {
    const float* from = words_at(first) + k * stride;
    for (int64_t i = 0; i < kBand; i += 16) __builtin_prefetch(from + 16 * stride + i);
    for (int64_t i = 0; i < whole; i += kStrip)
      std::memcpy(to + i * step + k * kStrip, from + i, kStrip * sizeof(float));
    if (whole < rows.size())
      std::copy(from + whole, from + rows.size(), to + whole * step + k * kStrip);
  }
}

// Where the strips of a band of rows lie.
struct Band {
  const float* words;
  int64_t strip_step, row_step, depth_step;
};

// Unless it is transposed or its rows end in half a word, a is read where it lies.
inline Band band_of_a(const Job& job, Span depth, Span rows, float* scratch) {
  const int64_t words = job.words(depth);
  if (job.call.transpose_a) {
    PackedLines a = job.shared_a;
    if (!a) pack_a(job, depth, rows, a = {scratch, rows.begin, depth.begin, words});
    const int64_t width = job.pairs ? kBand : kStrip;
    return {place_in(a, job, depth, rows.begin, width), job.pairs ? kStrip : kStrip * a.line_words,
            1, width};
  }
  const Cursor first = job.a + (rows.begin * job.call.k + depth.begin);
  const int64_t stride = job.call.k / job.per_word;
  if (job.call.k % job.per_word == 0) return {words_at(first), kStrip * stride, stride, 1};
  for (int64_t i = 0; i < rows.size(); ++i) {
    scratch[(i + 1) * words - 1] = 0;
    std::memcpy(scratch + i * words, (first + i * job.call.k).data, 2 * depth.size());
  }
  return {scratch, kStrip * words, words, 1};
}

template <bool kPairs>
HWY_NOINLINE void multiply_any(const TileProduct p) {
  multiply<kPairs>(p);
}

// The last few columns go through a tile of their own, so that no store passes the end of a row.
template <bool kPairs>
void multiply_edge(const TileProduct& edge, int64_t columns) {
  float tile[kStrip * kPanel];
  TileProduct p = edge;
  p.c = {tile, false};
  p.c_stride = kPanel;
  p.columns = round_up(columns, kLanes);
  p.bias = nullptr;
  multiply_any<kPairs>(p);
  for (int64_t i = 0; i < p.rows; ++i) {
    for_chunks(columns, [&](auto at) HWY_ATTR {
      at.store(at.load(tile + i * kPanel) + (edge.bias != nullptr ? at.load(edge.bias) : splat(0)),
               edge.c + i * edge.c_stride);
    });
  }
}

// One strip of a by every panel of a packed block.
template <bool kPairs>
HWY_NOINLINE void multiply_strip(const TileProduct& strip, int64_t panel_words) {
  TileProduct p = strip;
  p.b_stride = p.columns = kPanel;
  p.scale = 1;
  int64_t left = strip.columns;
  for (; left >= kPanel; left -= kPanel, p.b += panel_words, p.c = p.c + kPanel) {
    if (p.rows == kStrip) {
#pragma GCC unroll 6
      for (int64_t i = 0; i < kStrip; ++i) {
        const char* last = p.c.data + p.c.bytes(i * p.c_stride + kPanel - 1);
#pragma GCC unroll 4
        for (int64_t line = 0; line < kPanel / 16; ++line) {
          if (!p.c.bf16 || line < kPanel / 32) __builtin_prefetch(last - 64 * line, 1);
        }
      }
      multiply_block<kStrip, kWidestBlock, kPairs>(p, 0, 0);
    } else {
      multiply_any<kPairs>(p);
    }
    if (p.bias != nullptr) p.bias += kPanel;
  }
  if (left > 0) multiply_edge<kPairs>(TileProduct(p), left);
}

template <bool kPairs>
void multiply_blocks(const Job& job) {
  float* const scratch = thread_scratch();
  for_parts(
      job.depth, (job.c.bf16 ? kWholeDepth : kDepth) * job.per_word, job.per_word,
      [&](Span depth) HWY_ATTR {
        const bool first = depth.begin == job.depth.begin;
        for_parts(job.columns, kBlockWords / job.words(depth), kPanel, [&](Span columns) HWY_ATTR {
          PackedLines b = job.shared_b;
          if (!b)
            pack_b(job, depth, columns,
                   b = {scratch, columns.begin, depth.begin, job.words(depth)});
          TileProduct strip{
              .b = place_in(b, job, depth, columns.begin, kPanel),
              .c_stride = job.call.n,
              .columns = columns.size(),
              .depth = job.words(depth),
              .bias = job.bias != nullptr && first ? job.bias + columns.begin : nullptr};
          for (int64_t top = job.rows.begin; top < job.rows.end; top += kBand) {
            const Span rows = {top, std::min(job.rows.end, top + kBand)};
            const Band band = band_of_a(job, depth, rows, scratch + kBlockWords);
            strip.a = band.words;
            strip.a_row_step = band.row_step;
            strip.a_depth_step = band.depth_step;
            for (int64_t row = top; row < rows.end; row += kStrip, strip.a += band.strip_step) {
              strip.c = job.c + (row * job.call.n + columns.begin);
              strip.c.add |= !first;
              strip.rows = std::min(kStrip, rows.end - row);
              multiply_strip<kPairs>(strip, kPanel * b.line_words);
            }
          }
        });
      });
}

inline void run(const Job& job) {
  const int64_t results = job.rows.size() * job.columns.size();
  WorkCount::add({results * job.depth.size(), job.c.bytes(results)});
  if (job.pairs) return multiply_blocks<kKnowsPairs>(job);
  multiply_blocks<false>(job);
}

inline int64_t line_words(const Job& job, Span depth) { return job.words(depth); }

constexpr Method kMethod = {kBand, kPanel, false, line_words, pack_a, pack_b, run};

}  // namespace floats
#endif

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
