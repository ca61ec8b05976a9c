// Attention's products in int16, for AVX2. In the forward pass each query, key and value has a
// scale of its own, so no token's rounding depends on a later one.

#if defined(TAPEFORMER_ATTENTION_INT16_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_ATTENTION_INT16_INL_H
#undef TAPEFORMER_ATTENTION_INT16_INL_H
#else
#define TAPEFORMER_ATTENTION_INT16_INL_H
#endif

#include "core/cpu/attention_operands-inl.h"
#include "core/cpu/int16_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_AVX2

// out[keys, size] += weights[keys, queries] rows[queries, size], for a block of keys and a group of
// tiles. One tile's queries are too few to repay rounding, so without a group that is in f32.
class ProductOverQueries {
 public:
  static constexpr int64_t kQueries = kTileGroup * kTile, kStep = int16::row_words_in(kQueries);

  // `take` gives memory for so many floats.
  void use_scratch(int64_t size, const auto& take) {
    size_ = size;
    rows_ = take(kQueries * size);
    panels_ = take(round_up(size, int16::kPanel) * int16::words_in(kQueries));
    weights_ = take(kKeyBlock * kQueries);
  }

  void set_rows(int64_t tile, const float* rows) const {
    std::copy_n(rows, kTile * size_, rows_ + tile * kTile * size_);
  }
  void round_rows(int64_t tiles) {
    queries_ = tiles * kTile;
    int16::pack_columns<int16::kPanel>(rows_, size_, size_, queries_, panels_,
                                       int16::words_in(queries_));
  }

  // A tile sees the first `seen` of the block's keys.
  HWY_NOINLINE void set_weights(int64_t tile, const float* weights, int64_t seen,
                                int64_t keys) const {
    float* const to = weights_ + tile * kTile;
    for (int64_t key = 0; key < keys; ++key) {
      for_chunks(kTile, [&](auto at) TAPEFORMER_INLINED {
        at.store(key < seen ? at.load(weights + key * kTile) : splat(0), to + key * kQueries);
      });
    }
  }

  void add_to(float* out, int64_t keys) const {
    HWY_ALIGN float words[int16::kGroup * kStep];
    const auto multiply =
        has_vnni(false) ? int16::multiply_panel<true, false> : int16::multiply_panel<false, false>;
    for (int64_t key = 0; key < keys; key += int16::kGroup) {
      const int64_t count = std::min(int16::kGroup, keys - key);
      int16::pack_rows(weights_ + key * kQueries, kQueries, count, queries_, words, kStep);
      for (int64_t j = 0; j < size_; j += int16::kPanel) {
        float* const c = out + key * size_ + j;
        multiply({words, kStep, 1, panels_ + j * int16::words_in(queries_), queries_ / 2, c, size_,
                  c, size_},
                 count, std::min(int16::kPanel, size_ - j));
      }
    }
  }

 private:
  int64_t size_ = 0, queries_ = 0;
  float *rows_ = nullptr, *panels_ = nullptr, *weights_ = nullptr;
};

// It is used only by its own type, and takes from the f32 layout whatever it does not replace.
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method)
struct Int16HeadLayout : HeadLayout<false> {
  using GroupProduct = ProductOverQueries;
  static constexpr bool kRounds = true;
  static constexpr int64_t kStrip = 4;  // rows that are multiplied at once, which may pass the last
  // Weights get as many bits as a block's sum has room for, and each block has a scale of its own.
  // So a sharp key hides only the weights in its block that are under 1/21,800 of its own.
  static constexpr float kLargestWeight = 10900;
  static_assert(kLargestWeight * int16::kLargest * kKeyBlock < 0x1p31F);

  explicit Int16HeadLayout(int64_t size) : HeadLayout(size), step(int16::row_words_in(size)) {}

  static bool suits(int64_t size) { return size % kTile == 0 && size <= int16::kRun; }

  int64_t floats_of_rows(int64_t rows) const { return (rows + kStrip) * step; }
  int64_t floats_stacked(int64_t rows) const { return (rows / 2 + kStrip) * size; }
  int64_t floats_of_stacked_tile() const { return kTile * size; }

  void pack(const Cursor& from, int64_t stride, int64_t rows, int64_t all_rows, const Packed& to,
            Uses uses) const {
    int16::pack_rows(words_at(from), stride, rows, size, to.rows, step);
    std::fill(to.rows + rows * step, to.rows + floats_of_rows(all_rows), 0.0F);
    // Stacking only moves halves of words, so the code for bf16 serves.
    if (uses != kOverColumns)
      HeadLayout<true>(size).pack_stacked({to.rows, false}, 2 * step, all_rows, all_rows,
                                          to.stacked);
  }

  void pack_tile(const Cursor& from, int64_t stride, int64_t rows, const Packed& to, float* lanes,
                 Uses uses) const {
    pack(from, stride, rows, kTile, to, kOverColumns);
    transpose(to.rows, step, kTile, round_up(int16::words_in(size), kLanes), lanes, kTile);
    if (uses != kOverColumns) pack_rows(from, stride, rows, kTile, to.stacked);
  }

  void keys_by_lanes(const Packed& keys, int64_t key, int64_t count, const float* lanes, float* out,
                     float scale = 1) const {
    vnni_ ? multiply_by_lanes<true>(keys.rows + key * step, count, lanes, out, scale)
          : multiply_by_lanes<false>(keys.rows + key * step, count, lanes, out, scale);
  }

  // At most a block of keys, and an even number.
  void mix_keys(const float* weights, const Packed& keys, int64_t key, int64_t count,
                int64_t queries, float* out, bool add) const {
    HWY_ALIGN float words[kKeyBlock / 2 * kTile];
    HWY_ALIGN float scales[kTile];
    round_weights(weights, keys.rows + key * step + size / 2, count, words, scales);
    const float* stacked = keys.stacked + key / 2 * size;
    vnni_ ? multiply_weights<true>(words, scales, stacked, count, queries, {out, add})
          : multiply_weights<false>(words, scales, stacked, count, queries, {out, add});
  }

  const int64_t step;  // from one packed row to the next

 private:
  template <bool kVnni>
  HWY_NOINLINE void multiply_by_lanes(const float* rows, int64_t count, const float* lanes,
                                      float* out, float scale) const {
    const int64_t stride = step, words = size / 2;
    const Vec scales[] = {splat(scale) * hn::Load(Floats(), lanes + words * kTile),
                          splat(scale) * hn::Load(Floats(), lanes + words * kTile + kLanes)};
    for (; count > 0; count -= kStrip, rows += kStrip * stride, out += kStrip * kTile) {
      int16::Operands<kStrip> operands(rows, stride, 1, lanes, kTile);
      const auto sums = int16::sum_products<2, kVnni>(operands, words);
#pragma GCC unroll 8
      for (int64_t i = 0; i < 2 * kStrip; ++i) {
        hn::Store(sums.in_f32(i / 2, i % 2) * operands.word_of_row(i / 2) * scales[i % 2], Floats(),
                  out + i * kLanes);
      }
    }
  }

  template <bool kVnni>
  HWY_NOINLINE void multiply_weights(const float* words, const float* scales, const float* stacked,
                                     int64_t count, int64_t queries, const Cursor out) const {
    const int64_t width = size;
    for (int64_t column = 0; column < width; column += kTile) {
      for (int64_t query = 0; query < queries; query += kStrip) {
        int16::Operands<kStrip> operands(words + query, 1, kTile, stacked + column, width);
        const auto sums = int16::sum_products<2, kVnni>(operands, int16::value_words_in(count));
        float* to = reinterpret_cast<float*>(out.data) + query * width + column;
#pragma GCC unroll 8
        for (int64_t i = 0; i < 2 * kStrip; ++i) {
          const Chunk<true> at{i % 2 * kLanes, kLanes};
          at.store(hn::MulAdd(sums.in_f32(i / 2, i % 2), splat(scales[query + i / 2]),
                              out.add ? at.load(to) : splat(0)),
                   to);
          if (i % 2 == 1) to = int16::opaque(to + width);
        }
      }
    }
  }

  // Each weight takes on its key's scale, and then they are rounded with a scale for each query.
  HWY_NOINLINE void round_weights(const float* weights, const float* key_scales, int64_t count,
                                  float* words, float* scales) const {
    const int64_t stride = step;
    const auto two_keys = [&](int64_t key) TAPEFORMER_INLINED {
      const Vec first = splat(key_scales[key * stride]),
                second = splat(key_scales[(key + 1) * stride]);
      return Chunks{key * kTile}.load(weights) * Bundle{{first, first, second, second}};
    };
    const Vec least = splat(int16::kLeastMagnitude);
    Bundle most = {{least, least, least, least}};
    for (int64_t key = 0; key < count; key += 2) {
      most = each([](Vec a, Vec b) TAPEFORMER_INLINED { return int16::larger(a, hn::Abs(b)); },
                  most, two_keys(key));
    }
    Vec gains[2];
    for (int64_t half = 0; half < 2; ++half) {
      const Vec largest = int16::larger(most.parts[half], most.parts[half + 2]);
      hn::Store(largest * splat(1 / kLargestWeight), Floats(), scales + half * kLanes);
      gains[half] = splat(kLargestWeight) / largest;
    }
    for (int64_t key = 0; key < count; key += 2) {
      const Bundle v = two_keys(key);
      hn::Store(int16::round_across(v.parts[0], v.parts[2], gains[0]), Floats(),
                words + key * kLanes);
      hn::Store(int16::round_across(v.parts[1], v.parts[3], gains[1]), Floats(),
                words + (key + 1) * kLanes);
    }
    std::fill(words + count * kLanes, words + int16::value_words_in(count) * kTile, 0.0F);
  }

  const bool vnni_ = has_vnni(false);
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

#endif

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
