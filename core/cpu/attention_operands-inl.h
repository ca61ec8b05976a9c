// How attention lays one head out in words, and the three products that it takes of them.

#if defined(TAPEFORMER_ATTENTION_OPERANDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_ATTENTION_OPERANDS_INL_H
#undef TAPEFORMER_ATTENTION_OPERANDS_INL_H
#else
#define TAPEFORMER_ATTENTION_OPERANDS_INL_H
#endif

#include <variant>

#include "core/cpu/tile_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

constexpr int64_t kTile = 2 * kLanes;  // queries
constexpr int64_t kTileGroup = 4;      // tiles that visit a block of keys in turn, going backward
constexpr int64_t kKeyBlock = 96;      // keys whose rows stay in L1 cache from product to product

// One head's keys, values or queries, packed for the two ways that a product can read them. In f32
// the two are the same, and share their memory.
struct Packed {
  float* rows = nullptr;  // [rows, row_words]: words along the head, for a product over its columns
  float* stacked = nullptr;  // [words down the rows, padded], for a product over its rows
};

// Calls body(row, chunk) all over a matrix. Heads are narrow, so the inner loop runs down the rows.
template <typename Body>
HWY_INLINE void for_cells(int64_t rows, int64_t columns, const Body& body) {
  constexpr int64_t kRows = kLanes;
  int64_t top = 0;
  for (; top + kRows <= rows; top += kRows) {
    for_chunks(columns, [&](auto at) TAPEFORMER_INLINED {
#pragma GCC unroll 1
      for (int64_t row = top; row < top + kRows; ++row) body(row, at);
    });
  }
  for (; top < rows; ++top) for_chunks(columns, [&](auto at) TAPEFORMER_INLINED { body(top, at); });
}

// The products that an operand is packed for.
enum Uses { kOverColumns = 1, kOverRows = 2, kOverBoth = 3 };

// In f32, or in pairs of bf16.
template <bool kInPairs>
struct HeadLayout {
  using GroupProduct = std::monostate;  // each tile of a group takes its own products
  static constexpr bool kPairs = kInPairs;
  static constexpr bool kRounds = kPairs;  // then keys go two at a time, and e^x may be rough
  static constexpr int64_t kPerWord = kPairs ? 2 : 1;

  explicit HeadLayout(int64_t size)
      : size(size), padded(round_up(size, kLanes)), row_words(round_up(size / kPerWord, kLanes)) {}

  // The floats that so many packed rows take. A `stacked` of none shares the memory of `rows`.
  int64_t floats_of_rows(int64_t rows) const { return rows * row_words; }
  int64_t floats_stacked(int64_t rows) const { return kPairs ? rows / 2 * padded : 0; }
  int64_t floats_of_stacked_tile() const { return floats_stacked(kTile); }

  // Keys or values, with zeros from row `rows` up to `all_rows`.
  void pack(const Cursor& from, int64_t stride, int64_t rows, int64_t all_rows, const Packed& to,
            Uses uses) const {
    if (!kPairs || uses != kOverRows) pack_rows(from, stride, rows, all_rows, to.rows);
    if (kPairs && uses != kOverColumns) pack_stacked(from, stride, rows, all_rows, to.stacked);
  }

  // A tile's rows, and the same transposed as `lanes`, with zeros for absent queries.
  void pack_tile(const Cursor& from, int64_t stride, int64_t rows, const Packed& to, float* lanes,
                 Uses uses) const {
    pack(from, stride, rows, kTile, to, uses);
    transpose(to.rows, row_words, kTile, row_words, lanes, kTile);
  }

  // These two write zeros from row `rows` up to `all_rows`.
  HWY_NOINLINE void pack_rows(const Cursor from, int64_t stride, int64_t rows, int64_t all_rows,
                              float* to) const {
    const int64_t step = row_words;
    for_cells(rows, size / kPerWord, [=](int64_t row, auto at) TAPEFORMER_INLINED {
      const Vec words = kPairs
                            ? at.load(reinterpret_cast<const float*>(from.data + 2 * row * stride))
                            : at.load(from + row * stride);
      hn::StoreU(words, Floats(), to + row * step + at.index);
    });
    std::fill(to + rows * step, to + all_rows * step, 0.0F);
  }

  HWY_NOINLINE void pack_stacked(Cursor from, int64_t stride, int64_t rows, int64_t all_rows,
                                 float* to) const {
    from.bf16 = true;  // for the compiler
    const int64_t step = padded;
    for_cells(rows / 2, size, [=](int64_t pair, auto at) TAPEFORMER_INLINED {
      const Cursor first = from + 2 * pair * stride;
      hn::StoreU(load_pairs(at, first, first + stride), Floats(), to + pair * step + at.index);
    });
    std::fill(to + rows / 2 * step, to + all_rows / 2 * step, 0.0F);
    for_chunks(rows % 2 * size, [&](auto at) HWY_ATTR {
      at.store(load_pairs(at, from + (rows - 1) * stride, {}), to + rows / 2 * step);
    });
  }

  // Row i is multiplied by scales[i * kScaleStep].
  template <int64_t kScaleStep>
  HWY_NOINLINE void unpack(const float* from, int64_t rows, const Cursor to, int64_t stride,
                           const float* scales) const {
    const int64_t step = padded;
    const auto write = [=, this](const Cursor out) TAPEFORMER_INLINED {
      for_cells(rows, size, [=](int64_t row, auto at) TAPEFORMER_INLINED {
        at.store(splat(scales[row * kScaleStep]) * at.load(from + row * step), out + row * stride);
      });
    };
    // The usual case is compiled apart, without tests of the type and the mode.
    if (to.bf16 != kPairs || to.add) return write(to);
    Cursor usual = to;
    usual.bf16 = kPairs;
    usual.add = false;
    write(usual);
  }

  // out[keys, lanes] = scale rows[keys, size] lanes[size, lanes]
  HWY_NOINLINE void keys_by_lanes(const Packed& keys, int64_t key, int64_t count,
                                  const float* lanes, float* out, float scale = 1) const {
    multiply<kPairs>({keys.rows + key * row_words,
                      row_words,
                      1,
                      lanes,
                      kTile,
                      {out, false},
                      kTile,
                      count,
                      kTile,
                      size / kPerWord,
                      scale});
  }

  // out[queries, size] (+)= weights[keys, queries]' rows[keys, size], with words across the keys
  HWY_NOINLINE void mix_keys(const float* weights, const Packed& keys, int64_t key, int64_t count,
                             int64_t queries, float* out, bool add) const {
    multiply<kPairs>({weights,
                      1,
                      kTile,
                      keys.stacked + key / kPerWord * padded,
                      padded,
                      {out, add},
                      padded,
                      queries,
                      padded,
                      count / kPerWord});
  }

  // out[keys, size] += weights[keys, queries] tile[queries, size], with words along the queries
  HWY_NOINLINE void mix_queries(const float* weights, const Packed& tile, int64_t keys,
                                int64_t queries, float* out) const {
    multiply<kPairs>({weights,
                      kTile / kPerWord,
                      1,
                      tile.stacked,
                      padded,
                      {out, true},
                      padded,
                      keys,
                      padded,
                      (queries + kPerWord - 1) / kPerWord});
  }

  const int64_t size, padded, row_words;
};

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
