// The inner loop of products in int16, whose sums stay in registers.

#if defined(TAPEFORMER_INT16_SUMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_INT16_SUMS_INL_H
#undef TAPEFORMER_INT16_SUMS_INL_H
#else
#define TAPEFORMER_INT16_SUMS_INL_H
#endif

#include "core/cpu/int16_rounding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

#if TAPEFORMER_AVX512 || HWY_TARGET == HWY_AVX2
namespace int16 {

// Highway 1.0 lacks VNNI. And left alone, g++ reorders integer additions and runs out of registers.
// Unless `kHeld`, b stays in memory, and the multiplication reads it from there.
template <bool kVnni, bool kHeld>
HWY_INLINE Register add_products(Register a, const Register& b, Register sum) {
  Register products;
  if constexpr (kVnni && TAPEFORMER_AVX512) {  // NOLINT(bugprone-branch-clone): the asm differs
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (kVnni && kHeld) {
    asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  } else if constexpr (kVnni) {
    asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "m"(b));
  } else if constexpr (kHeld) {
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(products)
                 : "v"(a), "v"(b));
  } else {
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                 : "+x"(sum), "=&x"(products)
                 : "x"(a), "m"(b));
  }
  return sum;
}

// Hides where a pointer came from. Otherwise g++ works out every address of an unrolled loop ahead
// of time, and keeps them all on the stack.
template <typename T>
HWY_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Some packed rows of a and columns of b, over one run or less.
template <int kRows>
struct Operands {
  HWY_INLINE Operands(const float* first, int64_t row_step, int64_t a_step, const float* columns,
                      int64_t b_step)
      : b(reinterpret_cast<const Register*>(opaque(columns))),
        a_step(a_step),
        b_step(b_step / kLanes) {
#pragma GCC unroll 6
    for (int64_t row = 0; row < kRows; ++row)
      a[row] = opaque(row == 0 ? first : a[row - 1] + row_step);
  }

  HWY_INLINE void advance(int64_t words) {
#pragma GCC unroll 6
    for (const float*& row : a) row = opaque(row + words * a_step);
    b = opaque(b + words * b_step);
  }

  // At the end of a run, these are its scales.
  HWY_INLINE Vec word_of_row(int64_t row, int64_t word = 0) const {
    return splat(a[row][word * a_step]);
  }
  HWY_INLINE const Register& words_of_columns(int64_t vector, int64_t word = 0) const {
    return b[word * b_step + vector];
  }

  const float* a[kRows];
  const Register* b;
  int64_t a_step, b_step;  // from one word to the next
};

// In int32, row by row.
template <int kRows, int kVectors>
struct Sums {
  HWY_ALIGN Register values[kRows * kVectors];

  HWY_INLINE Vec in_f32(int64_t row, int64_t vector) const {
    return hn::ConvertTo(Floats(), hn::BitCast(Ints(), Vec{values[row * kVectors + vector]}));
  }
};

// Goes through `words`, a multiple of 4, and leaves the operands after them.
template <int kVectors, bool kVnni, int kRows>
HWY_INLINE Sums<kRows, kVectors> sum_products(Operands<kRows>& p, int64_t words) {
  constexpr int kSums = kRows * kVectors;
  Register sums[kSums];
#pragma GCC unroll 24
  for (int i = 0; i < kSums; ++i) sums[i] = Register{};
  const auto add_word = [&](int64_t word) TAPEFORMER_INLINED {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) {
      const Register a = p.word_of_row(i / kVectors, word).raw;
      const Register& b = p.words_of_columns(i % kVectors, word);
      // AVX2's 16 registers have room for two pieces of b.
      sums[i] = i % kVectors < 2 || TAPEFORMER_AVX512 ? add_products<kVnni, true>(a, b, sums[i])
                                                      : add_products<kVnni, false>(a, b, sums[i]);
    }
  };
  do {
    add_word(0);
    add_word(1);
    add_word(2);
    add_word(3);
    p.advance(4);
  } while ((words -= 4) > 0);
  Sums<kRows, kVectors> totals;
#pragma GCC unroll 24
  for (int i = 0; i < kSums; ++i) totals.values[i] = sums[i];
  // Many go through memory, so that what follows takes none of the loop's registers.
  if constexpr (kSums > 8) asm volatile("" : "+m"(totals));
  return totals;
}

}  // namespace int16
#endif

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
