// Vectors in registers. Highway compiles each kernel file once for every instruction set, so this
// header and the others that end in -inl.h have a guard that toggles, in place of #pragma once.
#if defined(TAPEFORMER_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_VECTORS_INL_H
#undef TAPEFORMER_VECTORS_INL_H
#else
#define TAPEFORMER_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <limits>
#include <type_traits>

#undef TAPEFORMER_AVX512
#define TAPEFORMER_AVX512 (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)
#undef TAPEFORMER_NEON
#define TAPEFORMER_NEON (HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128)
// The targets with matrix products of our own. The others leave them to oneDNN.
#undef TAPEFORMER_OWN_PRODUCTS
#define TAPEFORMER_OWN_PRODUCTS (TAPEFORMER_AVX512 || HWY_TARGET == HWY_AVX2 || TAPEFORMER_NEON)

// For a lambda whose vectors must stay in registers.
#define TAPEFORMER_INLINED HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Ints = hn::RebindToSigned<Floats>;
using Words = hn::RebindToUnsigned<Floats>;
using HalfWords = hn::Rebind<uint16_t, Floats>;
using Vec = hn::Vec<Floats>;

constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vec splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE float sum_of(Vec v) { return hn::GetLane(hn::SumOfLanes(Floats(), v)); }
HWY_INLINE float max_of(Vec v) { return hn::GetLane(hn::MaxOfLanes(Floats(), v)); }

// Several vectors that take each step of a formula together. A long formula on one vector mostly
// waits for its previous step, because the processor does not look as far ahead as the next vector.
constexpr int kBundle = 4;
struct Bundle {
  Vec parts[kBundle];
};

template <typename... Types>
concept AnyBundle = (std::is_same_v<Types, Bundle> || ...);

HWY_INLINE Vec part_of(Vec v, int /*index*/) { return v; }
HWY_INLINE Vec part_of(const Bundle& bundle, int index) { return bundle.parts[index]; }

// f(arguments...), part by part if any is a bundle. A plain vector then goes with every part.
template <typename F, typename... Arguments>
HWY_INLINE auto each(const F& f, const Arguments&... arguments) {
  if constexpr (AnyBundle<Arguments...>) {
    return Bundle{{f(part_of(arguments, 0)...), f(part_of(arguments, 1)...),
                   f(part_of(arguments, 2)...), f(part_of(arguments, 3)...)}};
  } else {
    return f(arguments...);
  }
}

#define TAPEFORMER_BUNDLE_OPERATOR(op)                                         \
  template <typename A, typename B>                                            \
  requires AnyBundle<A, B> HWY_INLINE Bundle operator op(A a, B b) {           \
    return each([](Vec x, Vec y) TAPEFORMER_INLINED { return x op y; }, a, b); \
  }
TAPEFORMER_BUNDLE_OPERATOR(+)
TAPEFORMER_BUNDLE_OPERATOR(-)
TAPEFORMER_BUNDLE_OPERATOR(*)
TAPEFORMER_BUNDLE_OPERATOR(/)
#undef TAPEFORMER_BUNDLE_OPERATOR

// a b + c
template <typename A, typename B, typename C>
HWY_INLINE auto mul_add(A a, B b, C c) {
  return each([](Vec x, Vec y, Vec z) TAPEFORMER_INLINED { return hn::MulAdd(x, y, z); }, a, b, c);
}

// Calls body(vectors...) for each part in order, or once if none is a bundle.
template <typename Body, typename... Arguments>
HWY_INLINE void in_order(const Body& body, const Arguments&... arguments) {
#pragma GCC unroll 4
  for (int i = 0; i < (AnyBundle<Arguments...> ? kBundle : 1); ++i) body(part_of(arguments, i)...);
}

// Cuts both vectors into runs of kRun lanes, and swaps the odd runs of `a` with the even ones of
// `b`.
template <int64_t kRun>
HWY_INLINE void swap_runs([[maybe_unused]] Vec& a, [[maybe_unused]] Vec& b) {
#if HWY_TARGET != HWY_SCALAR
  const Vec first = a;
  if constexpr (kRun == kLanes / 2) {
    a = hn::ConcatLowerLower(Floats(), b, first);
    b = hn::ConcatUpperUpper(Floats(), b, first);
  } else if constexpr (kRun == 4) {
    a = hn::OddEvenBlocks(hn::SwapAdjacentBlocks(b), first);
    b = hn::OddEvenBlocks(b, hn::SwapAdjacentBlocks(first));
  } else if constexpr (kRun == 2) {
    const hn::Repartition<uint64_t, Floats> twos;
    const auto second = hn::BitCast(twos, b);
    a = hn::BitCast(Floats(), hn::InterleaveLower(twos, hn::BitCast(twos, first), second));
    b = hn::BitCast(Floats(), hn::InterleaveUpper(twos, hn::BitCast(twos, first), second));
  } else {
    a = hn::OddEven(hn::DupEven(b), first);
    b = hn::OddEven(b, hn::DupOdd(first));
  }
#endif
}

// As many vectors as each has lanes, zeros at first.
struct Square {
  HWY_INLINE Square() {
#pragma GCC unroll 16
    for (Vec& row : rows) row = splat(0);
  }

  Vec rows[kLanes];

  template <int64_t kRun = kLanes / 2>
  HWY_INLINE void transpose() {
    if constexpr (kRun > 0) {
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        if ((i & kRun) == 0) swap_runs<kRun>(rows[i], rows[i | kRun]);
      }
      transpose<kRun / 2>();
    }
  }

  // Lane i of the result combines all lanes of row i, in far fewer steps than row by row.
  template <int64_t kRun = kLanes / 2, typename Combine>
  HWY_INLINE Vec reduce(const Combine& combine) const {
    if constexpr (kRun > 0) {
      Square halved;
#pragma GCC unroll 8
      for (int64_t i = 0; i < kRun; ++i) {
        Vec a = rows[i];
        Vec b = rows[i + kRun];
        swap_runs<kRun>(a, b);
        halved.rows[i] = combine(a, b);
      }
      return halved.reduce<kRun / 2>(combine);
    }
    return rows[0];
  }

  HWY_INLINE Vec sums() const {
    return reduce([](Vec a, Vec b) TAPEFORMER_INLINED { return a + b; });
  }
};

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
