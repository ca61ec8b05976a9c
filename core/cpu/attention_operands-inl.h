// How attention lays one head out in words, and the three products that it takes of them.

#if defined(TAPEFORMER_ATTENTION_OPERANDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_ATTENTION_OPERANDS_INL_H
#undef TAPEFORMER_ATTENTION_OPERANDS_INL_H
#else
#define TAPEFORMER_ATTENTION_OPERANDS_INL_H
#endif

#include <cstring>

#include "core/cpu/tile_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

constexpr int64_t kTile = 2 * kLanes;  // queries

// One head's keys, values or queries, packed for the two ways that a product can read them. In f32
// the two are the same, and share their memory.
struct Packed {
  float* rows = nullptr;     // [rows, padded]: words along the head, for a product over its columns
  float* stacked = nullptr;  // [words down the rows, padded], for a product over its rows
};

class HeadOperands {
 protected:
  HeadOperands(int64_t size, bool pairs)
      : size_(size),
        padded_(round_up(size, kLanes)),
        pairs_(pairs && size % 2 == 0),
        per_word_(pairs_ ? 2 : 1),
        row_words_(pairs_ ? round_up(size / 2, 8) : padded_) {}

  // These two write zeros from row `rows` up to `all_rows`.
  void pack_stacked(const Cursor& from, int64_t stride, int64_t rows, int64_t all_rows,
                    float* to) const {
    const int64_t size = size_;
    const int64_t padded = padded_;
    const bool pairs = pairs_;
    float* const end = to + all_rows / per_word_ * padded;
    for (int64_t row = 0; row < rows; row += pairs ? 2 : 1, to += padded) {
      const WordRow words(from, stride, row, rows, pairs);
      for_chunks(size,
                 [&](auto at) HWY_ATTR { hn::StoreU(words.load(at), Floats(), to + at.index); });
    }
    std::fill(to, end, 0.0F);
  }

  void pack_rows(const Cursor& from, int64_t stride, int64_t rows, int64_t all_rows,
                 float* to) const {
    if (!pairs_) return pack_stacked(from, stride, rows, all_rows, to);
    const int64_t words = size_ / 2;
    const int64_t step = row_words_;
    const char* row = from.data;
    for (int64_t i = 0; i < rows; ++i, row += 2 * stride) {
      int64_t word = 0;
      for (; word + 8 <= words; word += 8) std::memcpy(to + i * step + word, row + 4 * word, 32);
      if (word < words) std::memcpy(to + i * step + word, row + 4 * word, 4 * (words - word));
    }
    std::fill(to + rows * step, to + all_rows * step, 0.0F);
  }

  void unpack(const float* from, int64_t rows, Cursor to, int64_t stride, float scale) const {
    const int64_t size = size_;
    const int64_t padded = padded_;
    for (int64_t row = 0; row < rows; ++row, from += padded, to = to + stride) {
      for_chunks(size, [&](auto at) HWY_ATTR { at.store(splat(scale) * at.load(from), to); });
    }
  }

  // out[keys, lanes] = scale rows[keys, size] lanes[size, lanes]
  void keys_by_lanes(const Packed& keys, int64_t key, int64_t count, const float* lanes, float* out,
                     float scale = 1) const {
    multiply({keys.rows + key * row_words_,
              row_words_,
              1,
              lanes,
              kTile,
              {out, false},
              kTile,
              count,
              kTile,
              size_ / per_word_,
              pairs_,
              scale});
  }

  // out[queries, size] (+)= weights[keys, queries]' rows[keys, size], with words across the keys
  void mix_keys(const float* weights, const Packed& keys, int64_t key, int64_t count,
                int64_t queries, const Cursor& out) const {
    multiply({weights, 1, kTile, keys.stacked + key / per_word_ * padded_, padded_, out, padded_,
              queries, padded_, count / per_word_, pairs_});
  }

  // out[keys, size] += weights[keys, queries] tile[queries, size], with words along the queries
  void mix_queries(const float* weights, const Packed& tile, int64_t keys, int64_t queries,
                   float* out) const {
    multiply({weights,
              kTile,
              1,
              tile.stacked,
              padded_,
              {out, true},
              padded_,
              keys,
              padded_,
              (queries + per_word_ - 1) / per_word_,
              pairs_});
  }

  // Rewrites weights[count, kTile] as pairs: across the keys into `across`, which may be `weights`
  // itself, or else along the queries, in the first half of each row.
  static void pair_keys(const float* weights, int64_t count, float* across) {
    for (int64_t i = 0; i < count * kTile; i += 2 * kTile) {
      for_chunks(kTile, [&](auto at) HWY_ATTR {
        at.store(pair_across(at.load(weights + i), at.load(weights + i + kTile)), across + i / 2);
      });
    }
  }

  static void pair_queries(float* weights, int64_t count) {
    for (float* row = weights; row < weights + count * kTile; row += kTile) {
      hn::StoreU(pair_along(hn::LoadU(Floats(), row), hn::LoadU(Floats(), row + kLanes)), Floats(),
                 row);
    }
  }

  const int64_t size_, padded_;
  const bool pairs_;
  const int64_t per_word_, row_words_;
};

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
