// Small f32 matrix products held in registers, and the transposition that packs their operands.
// Attention's tiles and the blocked product are built from these.
#if defined(TAPEFORMER_TILE_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_TILE_PRODUCT_INL_H
#undef TAPEFORMER_TILE_PRODUCT_INL_H
#else
#define TAPEFORMER_TILE_PRODUCT_INL_H
#endif

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

// c[rows, columns] (+)= a[rows, depth] b[depth, columns]. The elements of `a` are read one by one,
// so it may be transposed. `columns` is a multiple of the vector width.
struct TileProduct {
  const float* a;
  int64_t a_row_step, a_depth_step;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  int64_t rows, columns, depth;
  bool add;
  const float* bias = nullptr;  // [columns]
};

// Six rows of two vectors fill AVX2's 16 registers: 12 sums, 2 pieces of b and 1 element of a.
template <int kRows, int kVectors>
HWY_INLINE void multiply_block(const TileProduct& p, int64_t row, int64_t column) {
  const float* a = p.a + row * p.a_row_step;
  const float* b = p.b + column;
  float* c = p.c + row * p.c_stride + column;
  Vec sums[kRows * kVectors];
#pragma GCC unroll 12
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i] = p.bias != nullptr ? hn::LoadU(Floats(), p.bias + column + i % kVectors * kLanes)
                                : hn::Zero(Floats());
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < p.depth; ++k, a += p.a_depth_step, b += p.b_stride) {
    const Vec first = hn::LoadU(Floats(), b);
    const Vec last = hn::LoadU(Floats(), b + (kVectors - 1) * kLanes);
#pragma GCC unroll 12
    for (int i = 0; i < kRows * kVectors; ++i) {
      const Vec element = splat(a[i / kVectors * p.a_row_step]);
      sums[i] = hn::MulAdd(element, i % kVectors == 0 ? first : last, sums[i]);
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* out = c + i / kVectors * p.c_stride + i % kVectors * kLanes;
    hn::StoreU(p.add ? sums[i] + hn::LoadU(Floats(), out) : sums[i], Floats(), out);
  }
}

template <int kVectors>
HWY_INLINE void multiply_panel(const TileProduct& p, int64_t column) {
  int64_t row = 0;
  // Eight rows go as 4 + 4: a block of two has too few sums to hide the latency of an FMA.
  for (; p.rows - row >= 6 && p.rows - row != 8; row += 6) {
    multiply_block<6, kVectors>(p, row, column);
  }
  for (; p.rows - row >= 4; row += 4) multiply_block<4, kVectors>(p, row, column);
  for (; p.rows - row >= 2; row += 2) multiply_block<2, kVectors>(p, row, column);
  if (row < p.rows) multiply_block<1, kVectors>(p, row, column);
}

HWY_NOINLINE inline void multiply(const TileProduct& product) {
  const TileProduct p = product;  // a local copy, which the stores to c cannot alias
  int64_t column = 0;
  for (; column + 2 * kLanes <= p.columns; column += 2 * kLanes) multiply_panel<2>(p, column);
  if (column < p.columns) multiply_panel<1>(p, column);
}

// to[columns, rows] = from[rows, columns]', four by four where there are vectors.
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
