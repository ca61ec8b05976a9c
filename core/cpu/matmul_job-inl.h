// What the blocked products in floating point and in integers share.

#if defined(TAPEFORMER_MATMUL_JOB_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_MATMUL_JOB_INL_H
#undef TAPEFORMER_MATMUL_JOB_INL_H
#else
#define TAPEFORMER_MATMUL_JOB_INL_H
#endif

#include "core/cpu/tile_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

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

// Calls body(chunk, where its words go) along a row that is being packed. Each kWidth columns of it
// go to another group, `group_words` further on.
template <int64_t kWidth, typename Body>
HWY_INLINE void for_places(int64_t columns, float* words, int64_t group_words, const Body& body) {
  int64_t j = 0;
  for (; j + kWidth <= columns; j += kWidth, words += group_words) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < kWidth; i += kLanes) body(Chunk<true>{j + i, kLanes}, words + i);
  }
  for_chunks(columns - j, [&](auto at) TAPEFORMER_INLINED {
    body(decltype(at){j + at.index, at.count}, words + at.index);
  });
}

HWY_INLINE const float* words_at(const Cursor& place) {
  return reinterpret_cast<const float*>(place.data);
}

// Where an operand lies packed. A line is a row of a or a column of b, as words along the depth.
// Lines are in groups, within which their words alternate: [groups, line_words, width].
struct PackedLines {
  float* words = nullptr;
  int64_t first_line = 0, first_depth = 0, line_words = 0;

  explicit operator bool() const { return words != nullptr; }
  // A word of the group of `width` lines that starts at `line`.
  float* at(int64_t line, int64_t word, int64_t width) const {
    return words + (line - first_line) * line_words + word * width;
  }
};

// One thread's part of one product: c[rows, columns] (+)= a[rows, depth] b[depth, columns].
struct Job {
  const kernel::Matmul& call;
  Cursor a, b, c;
  const float* bias;
  Span rows, columns, depth;
  PackedLines shared_a, shared_b;  // if the threads have packed one together
  bool pairs = a.bf16;
  int64_t per_word = pairs ? 2 : 1;

  int64_t words(Span part) const { return (part.size() + per_word - 1) / per_word; }
  void count_packing(Span part, Span lines) const {
    WorkCount::add({.bytes = a.bytes(part.size() * lines.size())});
  }
};

// Depths may be cut at any multiple of this.
constexpr int64_t kDepthUnit = 256;

// A way to multiply, as the code that shares a product among threads sees it.
struct Method {
  int64_t group, panel;  // packed rows and columns may be cut at multiples of these
  bool packs_plain_a;    // and not only a transposed one
  int64_t (*line_words)(const Job&, Span depth);
  void (*pack_a)(const Job&, Span depth, Span rows, const PackedLines& to);
  void (*pack_b)(const Job&, Span depth, Span columns, const PackedLines& to);
  void (*run)(const Job&);  // it packs whatever is not shared
};

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
