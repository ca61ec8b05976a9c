// Small matrix products held in registers, and what packs their operands. Attention's tiles and the
// blocked product are built from these.
//
// They work on 32-bit words. A word is one f32 or, where the processor multiplies them, a pair of
// bf16 values that are neighbours along the depth of the product. Sums are always f32.

#if defined(TAPEFORMER_TILE_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_TILE_PRODUCT_INL_H
#undef TAPEFORMER_TILE_PRODUCT_INL_H
#else
#define TAPEFORMER_TILE_PRODUCT_INL_H
#endif

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

#if TAPEFORMER_AVX512

// Six rows of four vectors take 29 of the 32 registers: 24 sums, 4 pieces of b and a word of a.
constexpr int kWidestBlock = 4;
constexpr bool kKnowsPairs = true;

// Highway 1.0 has none of AVX-512 BF16's instructions.
template <bool kPairs>
HWY_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
  if (!kPairs) return hn::MulAdd(a, b, sum);
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}

// Both vectors in bf16, one after the other, so that each word pairs neighbouring lanes.
HWY_INLINE Vec pair_along(Vec first, Vec second) {
  asm volatile("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first.raw) : "v"(second.raw));
  return first;
}

// Each word pairs a lane of `first` with the same lane of `second`.
HWY_INLINE Vec pair_across(Vec first, Vec second) {
  const auto lanes = hn::Iota(Words(), 0);
  const auto order = lanes + hn::ShiftLeft<16>(lanes + hn::Set(Words(), kLanes));
  const auto halves = hn::BitCast(Words(), pair_along(first, second));
  return Vec{_mm512_castsi512_ps(_mm512_permutexvar_epi16(order.raw, halves.raw))};
}

#else

constexpr int kWidestBlock = 2;  // 15 of AVX2's 16 registers
constexpr bool kKnowsPairs = false;

template <bool kPairs>
HWY_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
  return hn::MulAdd(a, b, sum);
}
HWY_INLINE Vec pair_along(Vec /*first*/, Vec /*second*/) { std::abort(); }
HWY_INLINE Vec pair_across(Vec /*first*/, Vec /*second*/) { std::abort(); }

#endif

// Whether operands of this type go into products as pairs. If not, they are widened to f32.
HWY_INLINE bool goes_in_pairs(const Tensor& operand) {
  return kKnowsPairs && operand.dtype() == DType::kBF16 && has_pair_products();
}

// c[rows, columns] (+)= scale (a[rows, depth] b[depth, columns] + bias), with the depth in words.
// Those of `a` are read one by one, so it may be transposed. `columns` is a multiple of the vector
// width.
struct TileProduct {
  const float* a;
  int64_t a_row_step, a_depth_step;
  const float* b;
  int64_t b_stride;
  Cursor c;
  int64_t c_stride;
  int64_t rows, columns, depth;
  bool pairs = false;
  float scale = 1;
  const float* bias = nullptr;  // [columns]
};

template <int kRows, int kVectors, bool kPairs>
HWY_INLINE void multiply_block(const TileProduct& p, int64_t row, int64_t column) {
  const float* a = p.a + row * p.a_row_step;
  const float* b = p.b + column;
  Vec sums[kRows * kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i] = p.bias != nullptr ? hn::LoadU(Floats(), p.bias + column + i % kVectors * kLanes)
                                : hn::Zero(Floats());
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < p.depth; ++k, a += p.a_depth_step, b += p.b_stride) {
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = multiply_add<kPairs>(splat(a[i / kVectors * p.a_row_step]),
                                     hn::LoadU(Floats(), b + i % kVectors * kLanes), sums[i]);
    }
  }
  const Cursor c = p.c + (row * p.c_stride + column);
  const int64_t stride = p.c_stride;
  const Vec scale = splat(p.scale);
  // The mode is tested once here, and not at each of the stores.
  const auto store_all = [&](const auto& store) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      store(Chunk<true>{i / kVectors * stride + i % kVectors * kLanes, kLanes}, scale * sums[i]);
    }
  };
  auto* floats = reinterpret_cast<float*>(c.data);
  if (kPairs && c.bf16) {
    store_all([&](auto at, Vec v) HWY_ATTR __attribute__((always_inline)) { at.store(v, c); });
  } else if (c.add) {
    store_all([&](auto at, Vec v) HWY_ATTR __attribute__((always_inline)) { at.add(v, floats); });
  } else {
    store_all([&](auto at, Vec v) HWY_ATTR __attribute__((always_inline)) { at.store(v, floats); });
  }
}

// The columns from `column` on, in panels of kVectors and then of fewer.
template <int kVectors, bool kPairs>
HWY_NOINLINE void multiply_panels(const TileProduct& product, int64_t column) {
  const TileProduct p = product;  // a local copy, which the stores to c cannot alias
  for (; column + kVectors * kLanes <= p.columns; column += kVectors * kLanes) {
    int64_t row = 0;
    // Eight rows go as 4 + 4: a block of two has too few sums to hide the latency of an FMA.
    for (; p.rows - row >= 6 && p.rows - row != 8; row += 6)
      multiply_block<6, kVectors, kPairs>(p, row, column);
    for (; p.rows - row >= 4; row += 4) multiply_block<4, kVectors, kPairs>(p, row, column);
    for (; row < p.rows; ++row) multiply_block<1, kVectors, kPairs>(p, row, column);
  }
  if constexpr (kVectors > 1) {
    if (column < p.columns) multiply_panels<kVectors / 2, kPairs>(product, column);
  }
}

// Only a product of pairs can write bf16.
HWY_INLINE void multiply(const TileProduct& product) {
  if (product.pairs) return multiply_panels<kWidestBlock, kKnowsPairs>(product, 0);
  multiply_panels<kWidestBlock, false>(product, 0);
}

// One row of words from a matrix whose rows run along the depth: one row of it, or a pair of rows.
// The second of a pair is absent after an odd depth.
struct WordRow {
  Cursor first, second;
  bool pairs;

  WordRow(const Cursor& matrix, int64_t stride, int64_t row, int64_t rows, bool pairs)
      : first(matrix + row * stride),
        second(pairs && row + 1 < rows ? first + stride : Cursor()),
        pairs(pairs) {}

  template <typename At>
  HWY_INLINE Vec load(At at) const {
    if (!kKnowsPairs || !pairs) return at.load(first);
    const Vec low = hn::BitCast(Floats(), hn::ShiftRight<16>(hn::BitCast(Words(), at.load(first))));
    return second ? hn::Or(low, at.load(second)) : low;
  }
};

// to[columns, rows] = from[rows, columns]' in words, four by four where there are vectors.
HWY_INLINE void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                          float* to, int64_t to_stride) {
  const int64_t block_rows = kLanes >= 4 ? rows / 4 * 4 : 0;
  const int64_t block_columns = columns / 4 * 4;
#if HWY_TARGET != HWY_SCALAR
  const hn::FixedTag<float, 4> four;
  for (int64_t row = 0; row < block_rows; row += 4) {
    for (int64_t column = 0; column < block_columns; column += 4) {
      const auto in = [&](int i) HWY_ATTR {
        return hn::LoadU(four, from + (row + i) * from_stride + column);
      };
      const auto low_even = hn::InterleaveLower(four, in(0), in(2));
      const auto low_odd = hn::InterleaveLower(four, in(1), in(3));
      const auto high_even = hn::InterleaveUpper(four, in(0), in(2));
      const auto high_odd = hn::InterleaveUpper(four, in(1), in(3));
      float* out = to + column * to_stride + row;
      hn::StoreU(hn::InterleaveLower(four, low_even, low_odd), four, out);
      hn::StoreU(hn::InterleaveUpper(four, low_even, low_odd), four, out + to_stride);
      hn::StoreU(hn::InterleaveLower(four, high_even, high_odd), four, out + 2 * to_stride);
      hn::StoreU(hn::InterleaveUpper(four, high_even, high_odd), four, out + 3 * to_stride);
    }
  }
#endif
  for (int64_t row = block_columns == columns ? block_rows : 0; row < rows; ++row) {
    for (int64_t column = row < block_rows ? block_columns : 0; column < columns; ++column) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
}

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
