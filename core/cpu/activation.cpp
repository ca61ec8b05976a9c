// The FFN's bias and non-linearity in one pass. Backward also sums the bias gradient.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/activation.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// A function at a point. Forward passes ignore the slope, and the compiler drops its arithmetic.
template <typename V>
struct Point {
  V value, slope;
};

// The functions below are `kRough` if the activations are bf16, and then exact to about 1e-4.

// x sigmoid(u), where u = linear x + cubic x^3.
template <bool kRough, bool kCubic, typename V>
HWY_INLINE Point<V> self_gated(V x, float linear, float cubic) {
  const V square = x * x;
  const auto polynomial = [&](float constant, float factor) TAPEFORMER_INLINED {
    if constexpr (kCubic)
      return mul_add(square, splat(factor), splat(constant));
    else
      return splat(constant);
  };
  const V gate =
      kRough ? rough_reciprocal(
                   splat(1) + rough_power_of_two(x * polynomial(-kLog2E * linear, -kLog2E * cubic)))
             : sigmoid(x * polynomial(linear, cubic));
  const V value = x * gate;
  return {value, mul_add(value * (splat(1) - gate), polynomial(linear, 3 * cubic), gate)};
}

// x Phi(x), with the normal tail from Abramowitz and Stegun's formula 26.2.17 (error under 1e-7).
template <bool kRough, typename V>
HWY_INLINE Point<V> exact_gelu(V x) {
  const V density =
      splat(0.398942280F) * (kRough ? rough_power_of_two(splat(-0.5F * kLog2E) * x * x)
                                    : bounded_exponential(splat(-0.5F) * x * x));
  const V size = each([](Vec v) TAPEFORMER_INLINED { return hn::Abs(v); }, x);
  const V divisor = mul_add(size, splat(0.2316419F), splat(1));
  const V t = kRough ? rough_reciprocal(divisor) : splat(1) / divisor;
  V series = mul_add(splat(1.330274429F), t, splat(-1.821255978F));
  for (const float term : {1.781477937F, -0.356563782F, 0.319381530F}) {
    series = mul_add(series, t, splat(term));
  }
  const auto from_tail = [](Vec v, Vec tail) TAPEFORMER_INLINED {
    return hn::IfThenElse(v < splat(0), tail, splat(1) - tail);
  };
  const V below = each(from_tail, x, density * series * t);
  return {x * below, mul_add(x, density, below)};
}

template <Activation kKind, bool kRough, typename V>
HWY_INLINE Point<V> evaluate(V x) {
  if constexpr (kKind == Activation::kRelu || kKind == Activation::kReluSquared) {
    // Unlike Max, this keeps a NaN.
    const V positive =
        each([](Vec v) TAPEFORMER_INLINED { return hn::IfThenZeroElse(v < splat(0), v); }, x);
    if (kKind == Activation::kReluSquared) return {positive * positive, positive + positive};
    return {
        positive,
        each([](Vec v) TAPEFORMER_INLINED { return hn::IfThenElseZero(v > splat(0), splat(1)); },
             x)};
  } else if constexpr (kKind == Activation::kGelu || kKind == Activation::kGeGluExact) {
    return exact_gelu<kRough>(x);
  } else if constexpr (kKind == Activation::kSwiGlu) {
    return self_gated<kRough, false>(x, 1, 0);
  } else {
    // x (1 + tanh(z)) / 2 = x sigmoid(2z), where z = sqrt(2 / pi) (x + 0.044715 x^3).
    constexpr float kLinear = 1.5957691216F;
    return self_gated<kRough, true>(x, kLinear, kLinear * 0.044715F);
  }
}

// Calls body(kind, rough) with both as compile-time constants.
template <typename Body>
void with_kind(const kernel::BiasActivation& call, const Body& body) {
  const auto with_roughness = [&](auto kind) HWY_ATTR {
    if (call.x.dtype() == DType::kBF16) return body(kind, std::bool_constant<TAPEFORMER_AVX512>());
    body(kind, std::false_type());
  };
  const auto match = [&]<Activation... kKinds>() HWY_ATTR {
    ((call.kind == kKinds ? with_roughness(std::integral_constant<Activation, kKinds>()) : void()),
     ...);
  };
  match.template
  operator()<Activation::kRelu, Activation::kGelu, Activation::kGeluTanh, Activation::kReluSquared,
             Activation::kSwiGlu, Activation::kGeGlu, Activation::kGeGluExact>();
}

Tensor bias_or_zeros(const kernel::BiasActivation& call) {
  return call.bias ? call.bias : Tensor::zeros({call.x.columns()});
}

template <Activation kKind, bool kRough>
HWY_NOINLINE void forward_rows(const Tensor& xs, const float* bias, const Tensor& ys, Range rows) {
  const int64_t width = ys.columns();
  const int64_t stride = xs.columns();
  Cursor x = Cursor(xs) + rows.begin * stride;
  Cursor y = Cursor(ys) + rows.begin * width;
  for (int64_t row = rows.begin; row < rows.end; ++row, x = x + stride, y = y + width) {
    for_bundles(width, [&](auto at) TAPEFORMER_INLINED {
      auto value = evaluate<kKind, kRough>(at.load(x) + at.load(bias)).value;
      if (is_gated(kKind)) value = value * (at.load(x + width) + at.load(bias + width));
      at.store(value, y);
    });
  }
}

template <Activation kKind, bool kRough>
HWY_NOINLINE void backward_rows(const Tensor& xs, const float* bias, const Tensor& dys,
                                const Destination& dxs, float* dbias, Range rows) {
  const int64_t width = dys.columns();
  const int64_t stride = xs.columns();
  Cursor x = Cursor(xs) + rows.begin * stride;
  Cursor dy = Cursor(dys) + rows.begin * width;
  Cursor dx = Cursor(dxs) + rows.begin * stride;
  for (int64_t row = rows.begin; row < rows.end;
       ++row, x = x + stride, dy = dy + width, dx = dx + stride) {
    for_bundles(width, [&](auto at) TAPEFORMER_INLINED {
      const auto point = evaluate<kKind, kRough>(at.load(x) + at.load(bias));
      const auto incoming = at.load(dy);
      auto gradient = incoming * point.slope;
      if (is_gated(kKind)) {
        gradient = gradient * (at.load(x + width) + at.load(bias + width));
        at.store(incoming * point.value, dx + width);
        if (dbias != nullptr) at.add(incoming * point.value, dbias + width);
      }
      at.store(gradient, dx);
      if (dbias != nullptr) at.add(gradient, dbias);
    });
  }
}

void forward(const kernel::BiasActivation& call, const Tensor& y) {
  const Tensor bias = bias_or_zeros(call);
  parallel_for(y.rows(), 2 * y.columns(), [&](Range rows) HWY_ATTR {
    with_kind(call, [&](auto kind, auto rough) HWY_ATTR {
      forward_rows<kind(), rough()>(call.x, address_of(bias), y, rows);
    });
  });
}

void backward(const kernel::BiasActivation& call, const Tensor& dy, const Destination& dx,
              const Destination& dbias) {
  const Tensor bias = bias_or_zeros(call);
  ColumnSums sums(call.x.columns());
  parallel_for(dy.rows(), 2 * dy.columns(), [&](Range rows) HWY_ATTR {
    with_kind(call, [&](auto kind, auto rough) HWY_ATTR {
      backward_rows<kind(), rough()>(call.x, address_of(bias), dy, dx,
                                     dbias ? sums.start(rows.thread) : nullptr, rows);
    });
  });
  sums.finish(dbias);
}

void install_activation(Kernels& table) {
  table.activation = forward;
  table.activation_backward = backward;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_activation)
