// The exponential, the sigmoid and tanh, of a vector or a bundle. NaN stays NaN in each.

#if defined(TAPEFORMER_EXPONENTIAL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_EXPONENTIAL_INL_H
#undef TAPEFORMER_EXPONENTIAL_INL_H
#else
#define TAPEFORMER_EXPONENTIAL_INL_H
#endif

#include <numbers>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

constexpr float kLog2E = std::numbers::log2e_v<float>;

// e^x for x up to 88, to about 2 units in the last place, as 2^n e^r with |r| <= ln(2) / 2.
template <typename V>
HWY_INLINE V bounded_exponential(V x) {
  const Vec shifter = splat(0x1.8p23F + 127);  // leaves n + 127 in the lowest bits
  const V shifted = mul_add(x, splat(kLog2E), shifter);
  const V n = shifted - shifter;
  const V r = mul_add(n, splat(2.12194440e-4F), mul_add(n, splat(-0.693359375F), x));
  V series = mul_add(splat(8.2903e-3F), r, splat(4.18978e-2F));
  for (const float term : {0.16667636F, 0.4999915F, 0.9999997F, 1.0F}) {
    series = mul_add(series, r, splat(term));
  }
  const auto finish = [](Vec input, Vec bits, Vec factor) TAPEFORMER_INLINED {
    const Vec power = hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(Words(), bits)));
    return hn::IfThenZeroElse(input < splat(-87.3F), factor * power);
  };
  return each(finish, x, shifted, series);
}

template <typename V>
HWY_INLINE V exponential(V x) {
  const auto overflow = [](Vec input, Vec result) TAPEFORMER_INLINED {
    return hn::IfThenElse(input > splat(88.3F), splat(kInfinity), result);
  };
  return each(overflow, x, bounded_exponential(x));
}

template <typename V>
HWY_INLINE V sigmoid(V x) {
  const V negated = each([](Vec v) TAPEFORMER_INLINED { return hn::Neg(v); }, x);
  return splat(1) / (splat(1) + exponential(negated));
}

// 2 sigmoid(2x) - 1 cancels near 0, so there it is the Taylor series.
HWY_INLINE Vec hyperbolic_tangent(Vec x) {
  const Vec square = x * x;
  Vec series = splat(62.0F / 2835);
  for (const float term : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F})
    series = hn::MulAdd(series, square, splat(term));
  return hn::IfThenElse(square < splat(0.09F), x * series, splat(2) * sigmoid(x + x) - splat(1));
}

// The next two are for results that go into bf16 or int16, which round them anyway. They reach
// 1e-4, in about half the steps.
#if TAPEFORMER_AVX512

// 2^x, as 2^floor(x) times a cubic in the rest.
template <typename V>
HWY_INLINE V rough_power_of_two(V x) {
  constexpr int kDownwards = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
  const V rest =
      each([](Vec v) TAPEFORMER_INLINED { return Vec{_mm512_reduce_ps(v.raw, kDownwards)}; }, x);
  V series = mul_add(splat(0.0780246F), rest, splat(0.2260672F));
  for (const float term : {0.6958335F, 0.9999252F}) series = mul_add(series, rest, splat(term));
  const auto scale = [](Vec factor, Vec power) TAPEFORMER_INLINED {
    return Vec{_mm512_maskz_scalef_ps(-1, factor.raw, power.raw)};
  };
  return each(scale, series, x);
}

template <typename V>
HWY_INLINE V rough_reciprocal(V x) {
  return each([](Vec v) TAPEFORMER_INLINED { return Vec{_mm512_maskz_rcp14_ps(-1, v.raw)}; }, x);
}

#else

// 2^x for x up to 128, as 2^round(x) times a cubic in the rest.
template <typename V>
HWY_INLINE V rough_power_of_two(V x) {
  const Vec shifter = splat(0x1.8p23F + 127);
  const V shifted = x + shifter;
  const V rest = x - (shifted - shifter);
  V series = mul_add(splat(0.0551716F), rest, splat(0.2426111F));
  for (const float term : {0.6932610F, 0.9999281F}) series = mul_add(series, rest, splat(term));
  const auto finish = [](Vec input, Vec bits, Vec factor) TAPEFORMER_INLINED {
    const Vec power = hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(Words(), bits)));
    return hn::IfThenZeroElse(input < splat(-126), factor * power);
  };
  return each(finish, x, shifted, series);
}

template <typename V>
HWY_INLINE V rough_reciprocal(V x) {
  return splat(1) / x;
}

#endif

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
