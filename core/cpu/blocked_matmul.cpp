// The f32 matrix product for AVX2. There oneDNN falls back to a general GEMM, which packs both
// operands on every call and shares out work without regard to which core holds which rows. This
// one packs only what it must, and gives each thread the rows that the other kernels give it.

#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/blocked_matmul.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/tile_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_AVX2

// A strip of a stays in L1 cache while the panels of one block of b stream past it from L2.
constexpr int64_t kStrip = 6;           // rows
constexpr int64_t kPanel = 2 * kLanes;  // columns
constexpr int64_t kDepth = 384;
constexpr int64_t kBlockFloats = 48 << 10;
constexpr int64_t kStripsPacked = 8;  // at a time, so that whole cache lines of a are used
constexpr int64_t kScratchFloats = kBlockFloats + kStripsPacked * kStrip * kDepth;

struct Span {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Calls body(part) on near-equal parts of `whole`, in multiples of `unit` and no more than `most`.
template <typename Body>
HWY_INLINE void for_parts(Span whole, int64_t most, int64_t unit, const Body& body) {
  const int64_t units = (whole.size() + unit - 1) / unit;
  const int64_t parts = std::max<int64_t>(1, (units + most / unit - 1) / (most / unit));
  const int64_t step = (units + parts - 1) / parts * unit;
  for (int64_t begin = whole.begin; begin < whole.end; begin += step) {
    body(Span{begin, std::min(whole.end, begin + step)});
  }
}

// One thread's part of one product: c[rows, columns] (+)= a[rows, depth] b[depth, columns].
struct Job {
  const kernel::Matmul& call;
  const float *a, *b, *bias;
  float* c;
  bool add;
  Span rows, columns, depth;
};

// Into panels of [depth, kPanel], with zeros past the last column.
void pack_b(const Job& job, Span depth, Span columns, float* to) {
  const int64_t size = depth.size();
  const int64_t whole = columns.size() / kPanel * kPanel;
  if (whole < columns.size()) std::fill_n(to + whole * size, kPanel * size, 0.0F);
  if (job.call.transpose_b) {
    for (int64_t j = 0; j < columns.size(); j += kPanel) {
      transpose(job.b + (columns.begin + j) * job.call.k + depth.begin, job.call.k,
                std::min(kPanel, columns.size() - j), size, to + j * size, kPanel);
    }
    return;
  }
  const int64_t stride = job.call.n;
  const float* row = job.b + depth.begin * stride + columns.begin;
  for (int64_t k = 0; k < size; ++k, row += stride, to += kPanel) {
    for (int64_t j = 0; j < whole; j += kLanes) {
      hn::Store(hn::LoadU(Floats(), row + j), Floats(),
                to + j / kPanel * kPanel * size + j % kPanel);
    }
    if (whole < columns.size()) std::copy(row + whole, row + columns.size(), to + whole * size);
  }
}

// A transposed a, into strips of [depth, kStrip].
void pack_a(const Job& job, Span depth, Span rows, float* to) {
  const int64_t size = depth.size();
  const int64_t whole = rows.size() / kStrip * kStrip;
  const int64_t stride = job.call.m;
  const float* column = job.a + depth.begin * stride + rows.begin;
  for (int64_t k = 0; k < size; ++k, column += stride, to += kStrip) {
    for (int64_t i = 0; i < kStripsPacked * kStrip; i += 16)
      __builtin_prefetch(column + 16 * stride + i);
    for (int64_t i = 0; i < whole; i += kStrip) {
      std::memcpy(to + i * size, column + i, kStrip * sizeof(float));
    }
    if (whole < rows.size()) std::copy(column + whole, column + rows.size(), to + whole * size);
  }
}

// The last few columns go through a tile of their own, so that no store passes the end of a row.
void multiply_edge(TileProduct p, int64_t columns) {
  float tile[kStrip * kPanel];
  const TileProduct edge = p;
  p.c = tile;
  p.c_stride = kPanel;
  p.columns = columns > kLanes ? kPanel : kLanes;
  p.add = false;
  p.bias = nullptr;
  multiply(p);
  for (int64_t i = 0; i < p.rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      float& out = edge.c[i * edge.c_stride + j];
      out = tile[i * kPanel + j] + (edge.bias != nullptr ? edge.bias[j] : 0) + (edge.add ? out : 0);
    }
  }
}

// One strip of a by every panel of a packed block.
HWY_NOINLINE void multiply_strip(const TileProduct& strip) {
  TileProduct p = strip;
  p.b_stride = p.columns = kPanel;
  int64_t left = strip.columns;
  for (; left >= kPanel; left -= kPanel, p.b += kPanel * p.depth, p.c += kPanel) {
    if (p.rows == kStrip) {
      for (int64_t i = 0; i < kStrip; ++i) __builtin_prefetch(p.c + i * p.c_stride + kPanel - 1, 1);
      multiply_block<kStrip, 2>(p, 0, 0);
    } else {
      multiply(TileProduct(p));
    }
    if (p.bias != nullptr) p.bias += kPanel;
  }
  if (left > 0) multiply_edge(p, left);
}

void run(const Job& job, float* scratch) {
  const kernel::Matmul& call = job.call;
  float* strips = scratch + kBlockFloats;
  for_parts(job.depth, kDepth, 1, [&](Span depth) HWY_ATTR {
    const bool first = depth.begin == job.depth.begin;
    for_parts(job.columns, kBlockFloats / depth.size(), kPanel, [&](Span columns) HWY_ATTR {
      pack_b(job, depth, columns, scratch);
      for (int64_t row = job.rows.begin; row < job.rows.end; row += kStrip) {
        const int64_t packed = (row - job.rows.begin) % (kStripsPacked * kStrip);
        if (call.transpose_a && packed == 0) {
          pack_a(job, depth, {row, std::min(job.rows.end, row + kStripsPacked * kStrip)}, strips);
        }
        multiply_strip({.a = call.transpose_a ? strips + packed * depth.size()
                                              : job.a + row * call.k + depth.begin,
                        .a_row_step = call.transpose_a ? 1 : call.k,
                        .a_depth_step = call.transpose_a ? kStrip : 1,
                        .b = scratch,
                        .b_stride = kPanel,
                        .c = job.c + row * call.n + columns.begin,
                        .c_stride = call.n,
                        .rows = std::min(kStrip, job.rows.end - row),
                        .columns = columns.size(),
                        .depth = depth.size(),
                        .add = job.add || !first,
                        .bias = job.bias != nullptr && first ? job.bias + columns.begin : nullptr});
      }
    });
  });
}

// Threads share out whole products if there are enough, and otherwise the longest side. That is
// the depth in a weight's gradient, where each thread then sums its own rows into its own copy.
void multiply_in_parallel(const kernel::Matmul& call) {
  const int64_t size = call.m * call.n;
  const bool by_product = call.batch > 1;
  const int64_t longest = std::max({call.m, call.n, call.k});
  const int64_t count = by_product ? call.batch : longest;
  const int64_t cost = call.batch * size / count * call.k / 32;
  const int threads = threads_for(count, cost);
  const bool by_depth = !by_product && longest > std::max(call.m, call.n) && threads > 1;
  const Tensor scratch = Tensor::empty({threads, kScratchFloats});
  const Tensor partial = by_depth ? Tensor::empty({threads - 1, size}) : Tensor();
  parallel_for(count, cost, [&](Range range) HWY_ATTR {
    float* own = address_of(scratch) + range.thread * kScratchFloats;
    Job job{call,
            address_of(call.a),
            address_of(call.b),
            address_of(call.bias),
            address_of(call.out.tensor),
            call.out.add,
            {0, call.m},
            {0, call.n},
            {0, call.k}};
    for (int64_t i = range.begin; by_product && i < range.end; ++i) {
      job.a = address_of(call.a) + i * call.m * call.k;
      job.b = address_of(call.b) + i * call.k * call.n;
      job.c = address_of(call.out.tensor) + i * size;
      run(job, own);
    }
    if (by_product) return;
    Span& side = longest == call.m ? job.rows : job.columns;
    (longest > std::max(call.m, call.n) ? job.depth : side) = {range.begin, range.end};
    if (by_depth && range.thread > 0) {
      job.c = address_of(partial) + (range.thread - 1) * size;
      job.bias = nullptr;
      job.add = false;
    }
    run(job, own);
  });
  if (!by_depth) return;
  parallel_for(size, threads, [&](Range range) HWY_ATTR {
    float* out = address_of(call.out.tensor) + range.begin;
    for (int copy = 0; copy < threads - 1; ++copy) {
      const float* part = address_of(partial) + copy * size + range.begin;
      for_chunks(range.end - range.begin, [&](auto at) HWY_ATTR { at.add(at.load(part), out); });
    }
  });
}

// With only a few rows, as in generation, packing b would cost more than the product.
void matmul(const kernel::Matmul& call) {
  const bool f32 = call.a.dtype() == DType::kF32 && call.out.tensor.dtype() == DType::kF32;
  if (!f32 || call.m < 2 * kStrip || call.k == 0 || call.out.tensor.elements() == 0) {
    return onednn_matmul(call);
  }
  multiply_in_parallel(call);
}

void install(Kernels& table) { table.matmul = matmul; }

#else

void install(Kernels& /*table*/) {}

#endif

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_blocked_matmul)
