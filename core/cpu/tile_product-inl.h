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

// What a running sum is kept in. If it is Highway's struct, g++ keeps each twice around `asm`, and
// runs out of registers.
#if TAPEFORMER_AVX512 || HWY_TARGET == HWY_AVX2
using Register = float __attribute__((vector_size(kLanes * sizeof(float))));
HWY_INLINE Register in_register(Vec v) { return v.raw; }
#else
using Register = Vec;
HWY_INLINE Register in_register(Vec v) { return v; }
#endif

// sum + a b, where `a` is one word. If it is `kShared` with other sums, it goes through a register.
template <bool kPairs, bool kShared>
HWY_INLINE Register multiply_add(const float* a, Vec b, Register sum) {
  if constexpr (!kPairs) {
    sum = in_register(hn::MulAdd(splat(*a), b, Vec{sum}));
#if TAPEFORMER_AVX512
  } else if constexpr (kShared) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(splat(*a).raw), "v"(b.raw));
  } else {
    asm("vdpbf16ps %1%{1to16%}, %2, %0" : "+v"(sum) : "m"(*a), "v"(b.raw));
#endif
  }
  return sum;
}

// Six rows of four vectors take 29 of the 32 registers of AVX-512 or NEON: 24 sums, 4 pieces of b
// and a word of a. Six rows of two take 15 of AVX2's 16.
constexpr int kWidestBlock = TAPEFORMER_AVX512 || TAPEFORMER_NEON ? 4 : 2;

#if TAPEFORMER_AVX512

constexpr bool kKnowsPairs = true;

// Each word pairs a lane of `first` with the same lane of `second`.
HWY_INLINE Vec pair_across(Vec first, Vec second) {
  const auto lanes = hn::Iota(Words(), 0);
  const auto order = lanes + hn::ShiftLeft<16>(lanes + hn::Set(Words(), kLanes));
  const auto halves = hn::BitCast(Words(), pair_along(first, second));
  return Vec{_mm512_castsi512_ps(_mm512_permutexvar_epi16(order.raw, halves.raw))};
}

#else

constexpr bool kKnowsPairs = false;

HWY_INLINE Vec pair_across(Vec /*first*/, Vec /*second*/) { std::abort(); }

#endif

// Whether operands of this type go into products as pairs. If not, they are widened to f32.
HWY_INLINE bool goes_in_pairs(const Tensor& operand) {
  return kKnowsPairs && operand.dtype() == DType::kBF16 && has_pair_products();
}

// c[rows, columns] (+)= scale (a[rows, depth] b[depth, columns] + bias), with the depth in words.
// Those of `a` are read one by one, so it may be transposed. `columns` is a multiple of the vector
// width, and the depth is not 0.
struct TileProduct {
  const float* a;
  int64_t a_row_step, a_depth_step;
  const float* b;
  int64_t b_stride;
  Cursor c;  // only a product of pairs can write bf16
  int64_t c_stride;
  int64_t rows, columns, depth;
  float scale = 1;
  const float* bias = nullptr;  // [columns]
};

template <int kRows, int kVectors, bool kPairs>
HWY_INLINE void multiply_block(const TileProduct& p, int64_t row, int64_t column) {
  const float* a = p.a + row * p.a_row_step;
  const float* b = p.b + column;
  Register sums[kRows * kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i] =
        in_register(p.bias != nullptr ? hn::LoadU(Floats(), p.bias + column + i % kVectors * kLanes)
                                      : hn::Zero(Floats()));
  }
  if (p.depth <= 0) __builtin_unreachable();  // or g++ would copy every sum in every round
#pragma GCC unroll 2
  for (int64_t k = 0; k < p.depth; ++k, a += p.a_depth_step, b += p.b_stride) {
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = multiply_add<kPairs, (kVectors > 1)>(
          a + i / kVectors * p.a_row_step, hn::LoadU(Floats(), b + i % kVectors * kLanes), sums[i]);
    }
  }
  const Cursor c = p.c + (row * p.c_stride + column);
  const int64_t stride = p.c_stride;
  const Vec scale = splat(p.scale);
  // The mode is tested once here, and not at each of the stores.
  const auto store_all = [&](const auto& store) TAPEFORMER_INLINED {
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      store(Chunk<true>{i / kVectors * stride + i % kVectors * kLanes, kLanes},
            scale * Vec{sums[i]});
    }
  };
  auto* floats = reinterpret_cast<float*>(c.data);
  if (kPairs && c.bf16 && !c.add && kVectors % 2 == 0) {
#pragma GCC unroll 12
    for (int i = 0; i + 1 < kRows * kVectors; i += 2) {
      auto* words =
          reinterpret_cast<float*>(c.data + 2 * (i / kVectors * stride + i % kVectors * kLanes));
      hn::StoreU(pair_along(scale * Vec{sums[i]}, scale * Vec{sums[i + 1]}), Floats(), words);
    }
  } else if (kPairs && c.bf16) {
    store_all([&](auto at, Vec v) TAPEFORMER_INLINED { at.store(v, c); });
  } else if (c.add) {
    store_all([&](auto at, Vec v) TAPEFORMER_INLINED { at.add(v, floats); });
  } else {
    store_all([&](auto at, Vec v) TAPEFORMER_INLINED { at.store(v, floats); });
  }
}

// The columns from `column` on, in panels of kVectors and then of fewer. A narrow panel takes more
// rows at a time, so that there are enough sums to hide the latency of an FMA.
template <bool kPairs, int kVectors = kWidestBlock>
HWY_INLINE void multiply(const TileProduct& p, int64_t column = 0) {
  constexpr int kRows = kVectors == kWidestBlock ? 6 : 8 * kWidestBlock / 2 / kVectors;
  for (; column + kVectors * kLanes <= p.columns; column += kVectors * kLanes) {
    int64_t row = 0;
    for (; p.rows - row >= kRows && p.rows - row != kRows + 2; row += kRows)
      multiply_block<kRows, kVectors, kPairs>(p, row, column);
    for (; p.rows - row >= 4; row += 4) multiply_block<4, kVectors, kPairs>(p, row, column);
    for (; row < p.rows; ++row) multiply_block<1, kVectors, kPairs>(p, row, column);
  }
  if constexpr (kVectors > 1) multiply<kPairs, kVectors / 2>(p, column);
}

// The same chunk of two rows of bf16, as words. If `second` is absent, zeros stand for it.
template <typename At>
HWY_INLINE Vec load_pairs(At at, const Cursor& first, const Cursor& second) {
  const auto widened = [&](const Cursor& row) TAPEFORMER_INLINED {
    return hn::PromoteTo(Words(), at.load_halves(row));
  };
  if (!second) return hn::BitCast(Floats(), widened(first));
  return hn::BitCast(Floats(), hn::Or(widened(first), hn::ShiftLeft<16>(widened(second))));
}

// to[columns, rows] = from[rows, columns]' in words, a square at a time.
HWY_NOINLINE inline void transpose(const float* from, int64_t from_stride, int64_t rows,
                                   int64_t columns, float* to, int64_t to_stride) {
  for_chunks(rows, [&](auto down) TAPEFORMER_INLINED {
    for_chunks(columns, [&](auto along) TAPEFORMER_INLINED {
      Square square;
      const float* row = from + down.index * from_stride;
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i, row += from_stride) {
        square.rows[i] = i < down.count ? along.load(row) : splat(0);
        prefetch(row + 2 * kLanes * from_stride + along.index);
      }
      square.transpose();
      float* column = to + along.index * to_stride;
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i, column += to_stride) {
        if (i < along.count) down.store(square.rows[i], column);
      }
    });
  });
}

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
