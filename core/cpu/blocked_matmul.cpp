// Our own matrix product, for AVX2 and AVX-512. oneDNN shares out its work without regard to which
// core holds which rows, and is slow to pack a transposed operand. This one packs only what it
// must, and gives each thread the rows that the other kernels give it.

#include <hwy/aligned_allocator.h>

#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/blocked_matmul.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/int16_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

#if TAPEFORMER_AVX512 || HWY_TARGET == HWY_AVX2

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
float* thread_scratch() {
  thread_local const auto scratch = hwy::AllocateAligned<float>(kScratchWords);
  return scratch.get();
}

// From [depth, columns] into groups of [words, kWidth], with zeros in the last vector past the last
// column.
template <int64_t kWidth, bool kPairs>
HWY_NOINLINE void pack_columns(Cursor from, int64_t stride, int64_t columns, int64_t depth,
                               float* to) {
  constexpr int64_t kPerWord = kPairs ? 2 : 1;
  from.bf16 = kPairs;  // for the compiler
  const int64_t group_words = (depth + kPerWord - 1) / kPerWord * kWidth;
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

// Into panels of [depth, kPanel].
template <bool kPairs>
void pack_b(const Job& job, Span depth, Span columns, float* to) {
  const int64_t words = job.words(depth);
  if (!job.call.transpose_b) {
    return pack_columns<kPanel, kPairs>(job.b + (depth.begin * job.call.n + columns.begin),
                                        job.call.n, columns.size(), depth.size(), to);
  }
  const int64_t whole = columns.size() / kPanel * kPanel;
  if (whole < columns.size()) std::fill_n(to + whole * words, kPanel * words, 0.0F);
  for (int64_t j = 0; j < columns.size(); j += kPanel) {
    transpose(words_at(job.b + ((columns.begin + j) * job.call.k + depth.begin)),
              job.call.k / job.per_word, std::min(kPanel, columns.size() - j), words,
              to + j * words, kPanel);
  }
}

// Where the strips of a band of rows lie.
struct Band {
  const float* words;
  int64_t strip_step, row_step, depth_step;
};

// A transposed a. Pairs go into [depth, kBand], and f32 into strips of [depth, kStrip], which suit
// the smaller caches of AVX2's processors.
Band pack_transposed_a(const Job& job, Span depth, Span rows, float* to) {
  const int64_t stride = job.call.m;
  const Cursor first = job.a + (depth.begin * stride + rows.begin);
  if (job.pairs) {
    pack_columns<kBand, kKnowsPairs>(first, stride, rows.size(), depth.size(), to);
    return {to, kStrip, 1, kBand};
  }
  const int64_t words = depth.size();
  const int64_t whole = rows.size() / kStrip * kStrip;
  for (int64_t k = 0; k < words; ++k) {
    const float* from = words_at(first) + k * stride;
    for (int64_t i = 0; i < kBand; i += 16) __builtin_prefetch(from + 16 * stride + i);
    for (int64_t i = 0; i < whole; i += kStrip)
      std::memcpy(to + i * words + k * kStrip, from + i, kStrip * sizeof(float));
    if (whole < rows.size())
      std::copy(from + whole, from + rows.size(), to + whole * words + k * kStrip);
  }
  return {to, kStrip * words, 1, kStrip};
}

// Otherwise a is read where it lies, unless its rows end in half a word.
Band band_of_a(const Job& job, Span depth, Span rows, float* scratch) {
  if (job.call.transpose_a) return pack_transposed_a(job, depth, rows, scratch);
  const Cursor first = job.a + (rows.begin * job.call.k + depth.begin);
  const int64_t stride = job.call.k / job.per_word;
  if (job.call.k % job.per_word == 0) return {words_at(first), kStrip * stride, stride, 1};
  const int64_t words = job.words(depth);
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
HWY_NOINLINE void multiply_strip(const TileProduct& strip) {
  TileProduct p = strip;
  p.b_stride = p.columns = kPanel;
  p.scale = 1;
  int64_t left = strip.columns;
  for (; left >= kPanel; left -= kPanel, p.b += kPanel * p.depth, p.c = p.c + kPanel) {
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
          pack_b<kPairs>(job, depth, columns, scratch);
          TileProduct strip{
              .b = scratch,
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
              multiply_strip<kPairs>(strip);
            }
          }
        });
      });
}

void run(const Job& job) {
  if (int16::repays(job.call)) return int16::run(job);
  if (job.pairs) return multiply_blocks<kKnowsPairs>(job);
  multiply_blocks<false>(job);
}

// Threads share out whole products if there are several, and otherwise the longest side. That is
// the depth in a small weight's gradient, where each thread then sums its own rows into its own
// copy.
void multiply_in_parallel(const kernel::Matmul& call) {
  const int64_t size = call.m * call.n;
  const Job whole{call,        call.a,      call.b,     call.out, address_of(call.bias),
                  {0, call.m}, {0, call.n}, {0, call.k}};
  const bool by_product = call.batch > 1;
  const bool by_depth =
      !by_product && !whole.c.bf16 && call.transpose_a && call.k > std::max(call.m, call.n);
  const int64_t unit = by_depth ? whole.per_word : call.m >= call.n ? 4 : kLanes;
  const int64_t length = by_depth ? call.k : std::max(call.m, call.n);
  const int64_t count = by_product ? call.batch : (length + unit - 1) / unit;
  const int64_t cost = call.batch * size * call.k / count / 32;
  const int threads = threads_for(count, cost);
  const Tensor partial = by_depth && threads > 1 ? Tensor::empty({threads - 1, size}) : Tensor();
  parallel_for(count, cost, [&](Range range) HWY_ATTR {
    Job job = whole;
    for (int64_t i = range.begin; by_product && i < range.end; ++i) {
      job.a = whole.a + i * call.m * call.k;
      job.b = whole.b + i * call.k * call.n;
      job.c = whole.c + i * size;
      run(job);
    }
    if (by_product) return;
    Span& side = by_depth ? job.depth : call.m >= call.n ? job.rows : job.columns;
    side = {range.begin * unit, std::min(length, range.end * unit)};
    if (by_depth && range.thread > 0) {
      job.c = {address_of(partial) + (range.thread - 1) * size, false};
      job.bias = nullptr;
    }
    run(job);
  });
  if (!partial) return;
  parallel_for(size, threads, [&](Range range) HWY_ATTR {
    float* out = address_of(call.out.tensor) + range.begin;
    for (int copy = 0; copy < threads - 1; ++copy) {
      const float* part = address_of(partial) + copy * size + range.begin;
      for_chunks(range.end - range.begin, [&](auto at) HWY_ATTR { at.add(at.load(part), out); });
    }
  });
}

// One row by a weight matrix, as in generation. Packing would cost more than the product, so this
// reads each row of the weights once, where it lies.
void multiply_one_row(const kernel::Matmul& call) {
  constexpr int64_t kGroup = 4;
  const Tensor a = call.a.to(DType::kF32);
  parallel_for((call.n + kGroup - 1) / kGroup, call.k, [&](Range groups) HWY_ATTR {
    const float* x = address_of(a);
    const float* bias = address_of(call.bias);
    for (int64_t first = groups.begin * kGroup; first < groups.end * kGroup; first += kGroup) {
      const int64_t count = std::min(kGroup, call.n - first);
      Cursor weights[kGroup];
      Vec sums[kGroup];
      for (int64_t j = 0; j < kGroup; ++j) {
        weights[j] = Cursor(call.b) + (first + std::min(j, count - 1)) * call.k;
        sums[j] = splat(0);
      }
      for_chunks(call.k, [&](auto at) HWY_ATTR {
#pragma GCC unroll 4
        for (int64_t j = 0; j < kGroup; ++j) {
          sums[j] = hn::MulAdd(at.load(x), at.load(weights[j]), sums[j]);
          prefetch((weights[j] + (kGroup * call.k + at.index)).data);
        }
      });
      float dots[kLanes] = {};
      for (int64_t j = 0; j < kGroup; ++j) dots[j] = sum_of(sums[j]);
      const Chunk<false> at{0, count};
      at.store(at.load(dots) + (bias != nullptr ? at.load(bias + first) : splat(0)),
               Cursor(call.out) + first);
    }
  });
}

// A few rows do not repay the packing. Every thread packs a copy of its own, so many threads are
// better served by oneDNN too.
bool is_ours(const kernel::Matmul& call) {
  constexpr int kMostThreads = 8;
  if (int16::repays(call)) return true;
  // In f32, the gradient of a few outputs stays with oneDNN, so that stored runs repeat exactly.
  const bool rounded = call.int16 || call.a.dtype() == DType::kBF16;
  if ((call.m < 2 * kStrip && !(rounded && call.transpose_a)) || call.m == 0 || call.n == 0 ||
      call.k == 0 || call.batch == 0 || thread_count() > kMostThreads)
    return false;
  const bool wide_result = call.out.tensor.dtype() == DType::kF32;
  if (call.a.dtype() == DType::kF32) return wide_result;
  return goes_in_pairs(call.a) && (wide_result || call.k <= 2 * kWholeDepth) &&
         (!call.transpose_b || call.k % 2 == 0);
}

void matmul(const kernel::Matmul& call) {
  if (call.m == 1 && call.batch == 1 && call.transpose_b) return multiply_one_row(call);
  is_ours(call) ? multiply_in_parallel(call) : onednn_matmul(call);
}

void install(Kernels& table) { table.matmul = matmul; }

#else

void install(Kernels& /*table*/) {}

#endif

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_blocked_matmul)
