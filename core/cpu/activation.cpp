// The FFN's bias and non-linearity in one pass. Backward also sums the bias gradient.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/activation.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// A function at a point. Forward passes ignore the slope, and the compiler drops its arithmetic.
struct Point {
  Vec value, slope;
};

// x sigmoid(u), given u and du/dx.
HWY_INLINE Point self_gated(Vec x, Vec u, Vec du) {
  const Vec gate = sigmoid(u);
  const Vec value = x * gate;
  return {value, hn::MulAdd(value * (splat(1) - gate), du, gate)};
}

// x Phi(x), with the normal tail from Abramowitz and Stegun's formula 26.2.17 (error under 1e-7).
HWY_INLINE Point exact_gelu(Vec x) {
  const Vec density = splat(0.398942280F) * exponential(splat(-0.5F) * x * x);
  const Vec t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.2316419F), splat(1));
  Vec series = splat(1.330274429F);
  for (const float term : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
    series = hn::MulAdd(series, t, splat(term));
  }
  const Vec tail = density * series * t;
  const Vec below = hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
  return {x * below, hn::MulAdd(x, density, below)};
}

template <Activation kKind>
HWY_INLINE Point evaluate(Vec x) {
  if constexpr (kKind == Activation::kRelu || kKind == Activation::kReluSquared) {
    const Vec positive = hn::IfThenZeroElse(x < splat(0), x);  // unlike Max, this keeps a NaN
    if (kKind == Activation::kReluSquared) return {positive * positive, positive + positive};
    return {positive, hn::IfThenElseZero(x > splat(0), splat(1))};
  } else if constexpr (kKind == Activation::kGelu) {
    return exact_gelu(x);
  } else if constexpr (kKind == Activation::kSwiGlu) {
    return self_gated(x, x, splat(1));
  } else {
    // x (1 + tanh(z)) / 2 = x sigmoid(2z), where z = sqrt(2 / pi) (x + 0.044715 x^3).
    constexpr float kLinear = 1.5957691216F;
    constexpr float kCubic = kLinear * 0.044715F;
    const Vec square = x * x;
    return self_gated(x, x * hn::MulAdd(square, splat(kCubic), splat(kLinear)),
                      hn::MulAdd(square, splat(3 * kCubic), splat(kLinear)));
  }
}

// Calls body(kind) with the kind as a compile-time constant.
template <typename Body>
void with_kind(Activation kind, const Body& body) {
  const auto match = [&]<Activation... kKinds>() HWY_ATTR {
    ((kind == kKinds ? body(std::integral_constant<Activation, kKinds>()) : void()), ...);
  };
  match.template operator()<Activation::kRelu, Activation::kGelu, Activation::kGeluTanh,
                            Activation::kReluSquared, Activation::kSwiGlu, Activation::kGeGlu>();
}

Tensor bias_or_zeros(const kernel::BiasActivation& call) {
  return call.bias ? call.bias : Tensor::zeros({call.x.columns()});
}

template <Activation kKind>
void forward_rows(const Tensor& xs, const float* bias, const Tensor& ys, Range rows) {
  const int64_t width = ys.columns();
  const int64_t stride = xs.columns();
  Cursor x = Cursor(xs) + rows.begin * stride;
  Cursor y = Cursor(ys) + rows.begin * width;
  for (int64_t row = rows.begin; row < rows.end; ++row, x = x + stride, y = y + width) {
    for_chunks(width, [&](auto at) HWY_ATTR {
      Vec value = evaluate<kKind>(at.load(x) + at.load(bias)).value;
      if (is_gated(kKind)) value = value * (at.load(x + width) + at.load(bias + width));
      at.store(value, y);
    });
  }
}

template <Activation kKind>
void backward_rows(const Tensor& xs, const float* bias, const Tensor& dys, const Destination& dxs,
                   float* dbias, Range rows) {
  const int64_t width = dys.columns();
  const int64_t stride = xs.columns();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Cursor x = Cursor(xs) + row * stride;
    const Cursor dy = Cursor(dys) + row * width;
    const Cursor dx = Cursor(dxs) + row * stride;
    for_chunks(width, [&](auto at) HWY_ATTR {
      const Point point = evaluate<kKind>(at.load(x) + at.load(bias));
      const Vec incoming = at.load(dy);
      Vec gradient = incoming * point.slope;
      if (is_gated(kKind)) {
        gradient = gradient * (at.load(x + width) + at.load(bias + width));
        at.store(incoming * point.value, dx + width);
        at.add(incoming * point.value, dbias + width);
      }
      at.store(gradient, dx);
      at.add(gradient, dbias);
    });
  }
}

void forward(const kernel::BiasActivation& call, const Tensor& y) {
  const Tensor bias = bias_or_zeros(call);
  parallel_for(y.rows(), 2 * y.columns(), [&](Range rows) HWY_ATTR {
    with_kind(call.kind,
              [&](auto kind) HWY_ATTR { forward_rows<kind()>(call.x, address_of(bias), y, rows); });
  });
}

void backward(const kernel::BiasActivation& call, const Tensor& dy, const Destination& dx,
              const Destination& dbias) {
  const Tensor bias = bias_or_zeros(call);
  ColumnSums sums(call.x.columns());
  parallel_for(dy.rows(), 2 * dy.columns(), [&](Range rows) HWY_ATTR {
    with_kind(call.kind, [&](auto kind) HWY_ATTR {
      backward_rows<kind()>(call.x, address_of(bias), dy, dx, sums.start(rows.thread), rows);
    });
  });
  sums.finish(dbias);
}

void install(Kernels& table) {
  table.activation = forward;
  table.activation_backward = backward;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_activation)
