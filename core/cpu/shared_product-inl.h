// How threads share a matrix product. The result is cut into blocks, and each is one thread's work.
// An operand that several blocks need is packed once, by all the threads together.
//
// Just two threads keep apart instead. Reading what the other has packed costs each of them more
// than packing the weights twice, or than adding up one spare copy of a weight's gradient.

#if defined(TAPEFORMER_SHARED_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_SHARED_PRODUCT_INL_H
#undef TAPEFORMER_SHARED_PRODUCT_INL_H
#else
#define TAPEFORMER_SHARED_PRODUCT_INL_H
#endif

#include <hwy/aligned_allocator.h>

#include <numeric>

#include "core/cpu/matmul_job-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

#if TAPEFORMER_OWN_PRODUCTS

inline int64_t units_in(Span span, int64_t unit) { return (span.size() + unit - 1) / unit; }

// A span in `count` near-equal parts, which are cut at multiples of `unit`.
struct Parts {
  Span whole;
  int64_t unit = 1, count = 1;

  Span operator[](int64_t index) const {
    const int64_t units = units_in(whole, unit);
    return {whole.begin + units * index / count * unit,
            std::min(whole.end, whole.begin + units * (index + 1) / count * unit)};
  }
};

inline Parts at_most(int64_t count, Span whole, int64_t unit) {
  return {whole, unit, std::min(count, units_in(whole, unit))};
}

// The memory for operands that are packed together. It is not from the pool, which would lend it to
// a smaller activation between two products, and allocate another each time.
constexpr int64_t kSharedWords = 1 << 20;
inline float* shared_memory() {
  thread_local const auto memory = hwy::AllocateAligned<float>(kSharedWords);
  return memory.get();
}

// Some of a call's products, or a part of them, and how that is cut for a number of threads.
struct Plan {
  Plan(const Job& job, Span items, const Method& method, int threads)
      : job(job), items(items), method(method), team((threads - 1) / items.size() + 1) {
    if (team == 2) cut_in_two();
    if (team > 2) cut_for_many();
  }

  // How the packing of an operand is cut. It has no pieces unless the operand is shared.
  struct Packing {
    Parts depth{.count = 0}, lines;
    int64_t words = 0;
    int64_t pieces() const { return depth.count * lines.count; }
  };

  int64_t blocks() const { return depths.count * rows.count * columns.count; }
  int64_t shared_words() const { return items.size() * (a.words + b.words); }

  Job job;
  Span items;  // of the batch
  const Method& method;
  int64_t team;  // threads for each item
  Parts depths{job.depth}, rows{job.rows}, columns{job.columns};
  Packing a, b;

 private:
  // Along the longest side. In a small weight's gradient that is the depth, where each thread then
  // has the rows of the batch that other kernels give it.
  void cut_in_two() {
    const kernel::Matmul& call = job.call;
    if (call.transpose_a && !job.c.bf16 && call.k > std::max(call.m, call.n) && items.size() == 1) {
      depths = at_most(2, job.depth, job.per_word);
    } else if (call.m >= call.n) {
      rows = at_most(2, job.rows, 4);
    } else {
      columns = at_most(2, job.columns, kLanes);
    }
  }

  // Along one side if that is long enough, so that only the other operand is shared. More blocks
  // than threads let a fast core take some from a slow one.
  void cut_for_many() {
    constexpr int64_t kFewestRows = 32, kUsualSide = 64, kMostBlocks = 8;
    const auto blocks = [&](Span side) {
      return team * std::clamp<int64_t>(side.size() / team / kUsualSide, 1, kMostBlocks);
    };
    if (job.rows.size() >= std::max(job.columns.size(), team * kFewestRows)) {
      rows = at_most(blocks(job.rows), job.rows, 4);
    } else if (job.columns.size() >= team * 2 * method.panel) {
      columns = at_most(blocks(job.columns), job.columns, method.panel);
    } else {
      rows = at_most(job.rows.size(), job.rows, method.group);
      columns = at_most(job.columns.size(), job.columns, method.panel);
    }
    if (columns.count > 1 && (job.call.transpose_a || method.packs_plain_a))
      a = packing(job.rows, method.group, job.call.transpose_a);
    if (rows.count > 1) b = packing(job.columns, method.panel, !job.call.transpose_b);
  }

  Packing packing(Span lines, int64_t unit, bool depth_first) const {
    const bool by_depth = depth_first && job.depth.size() % kDepthUnit == 0;
    const int64_t parts = by_depth ? std::gcd(team, job.depth.size() / kDepthUnit) : 1;
    return {at_most(parts, job.depth, kDepthUnit), at_most(team / parts, lines, unit),
            round_up(lines.size(), unit) * method.line_words(job, job.depth)};
  }
};

// A plan while it is carried out. Each thread of one region calls `pack`, `multiply` and `finish`.
class SharedProduct {
 public:
  SharedProduct(const Plan& plan, int threads, float* memory)
      : plan_(plan),
        memory_(memory),
        spare_(plan.depths.count > 1 ? Tensor::empty({plan.job.call.m * plan.job.call.n})
                                     : Tensor()),
        packing_a_(plan.items.size() * plan.a.pieces(), threads),
        packing_b_(plan.items.size() * plan.b.pieces(), threads),
        blocks_(plan.items.size() * plan.blocks(), threads),
        additions_(spare_ ? 2 : 0, threads) {}

  void pack(int thread) {
    const auto take = [&](Pieces& pieces, const Plan::Packing& cut, auto pack_lines,
                          PackedLines Job::*to) HWY_ATTR {
      pieces.take(thread, [&](int64_t piece) HWY_ATTR {
        const Job job = job_of(piece / cut.pieces());
        pack_lines(job, cut.depth[piece % cut.pieces() / cut.lines.count],
                   cut.lines[piece % cut.lines.count], job.*to);
      });
    };
    take(packing_a_, plan_.a, plan_.method.pack_a, &Job::shared_a);
    take(packing_b_, plan_.b, plan_.method.pack_b, &Job::shared_b);
  }

  void multiply(int thread) {
    packing_a_.wait();
    packing_b_.wait();
    blocks_.take(thread, [&](int64_t block) HWY_ATTR {
      Job job = job_of(block / plan_.blocks());
      const int64_t place = block % plan_.blocks() / plan_.columns.count;
      job.columns = plan_.columns[block % plan_.columns.count];
      job.rows = plan_.rows[place % plan_.rows.count];
      job.depth = plan_.depths[place / plan_.rows.count];
      if (job.depth.begin > plan_.job.depth.begin) {
        job.c = spare_;
        job.bias = nullptr;
      }
      plan_.method.run(job);
    });
  }

  // Adds the spare copy, if there is one.
  void finish(int thread) {
    additions_.take(thread, [&](int64_t piece) HWY_ATTR {
      blocks_.wait();
      const Span half = Parts{{0, spare_.elements()}, kLanes, 2}[piece];
      float* const total = reinterpret_cast<float*>(job_of(0).c.data) + half.begin;
      const float* const spare = address_of(spare_) + half.begin;
      WorkCount::add({.bytes = 8 * half.size()});
      for_chunks(half.size(), [&](auto at) HWY_ATTR { at.add(at.load(spare), total); });
    });
  }

 private:
  Job job_of(int64_t index) const {
    Job job = plan_.job;
    const kernel::Matmul& call = job.call;
    const int64_t item = plan_.items.begin + index;
    job.a = job.a + item * call.m * call.k;
    job.b = job.b + item * call.k * call.n;
    job.c = job.c + item * call.m * call.n;
    float* const own = memory_ + index * (plan_.a.words + plan_.b.words);
    const int64_t line_words = plan_.method.line_words(job, job.depth);
    if (plan_.a.words > 0) job.shared_a = {own, job.rows.begin, job.depth.begin, line_words};
    if (plan_.b.words > 0)
      job.shared_b = {own + plan_.a.words, job.columns.begin, job.depth.begin, line_words};
    return job;
  }

  const Plan& plan_;
  float* memory_;
  Tensor spare_;
  Pieces packing_a_, packing_b_, blocks_, additions_;
};

// What does not fit the shared memory goes half at a time.
inline void multiply_in_parallel(const Job& job, Span items, const Method& method, int threads) {
  const Plan plan(job, items, method, threads);
  if (plan.shared_words() <= kSharedWords) {
    SharedProduct product(plan, threads, shared_memory());
    return on_threads(threads, [&](int thread) HWY_ATTR {
      product.pack(thread);
      product.multiply(thread);
      product.finish(thread);
    });
  }
  for (const int half : {0, 1}) {
    Job part = job;
    Span part_items = items;
    if (items.size() > 1) {
      part_items = Parts{items, 1, 2}[half];
    } else if (!job.c.bf16 && job.depth.size() > 4 * kDepthUnit) {  // partial sums must be f32
      part.depth = Parts{job.depth, kDepthUnit, 2}[half];
      part.c.add |= half > 0;
      if (half > 0) part.bias = nullptr;
    } else if (plan.a.words > plan.b.words) {
      part.rows = Parts{job.rows, method.group, 2}[half];
    } else {
      part.columns = Parts{job.columns, method.panel, 2}[half];
    }
    multiply_in_parallel(part, part_items, method, threads);
  }
}

#endif

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
