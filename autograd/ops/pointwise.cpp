// Functions of one element, and the FFN's fused bias and activation.

#include "autograd/ops/support.h"

namespace tapeformer {
namespace {

Var unary(std::string_view name, kernel::UnaryOp op, const Var& x) {
  check_real(name, x);
  const DType dtype = op == kernel::UnaryOp::kLogSigmoid ? DType::kF32 : x.value().dtype();
  const kernel::Unary call{op, x.value(), Tensor::empty(x.shape(), dtype)};
  kernels().unary(call);
  return apply_op({name, {x}}, call.y, [call](const Gradients& g) {
    kernels().unary_backward(call, g.output(), g.input(0));
  });
}

}  // namespace

Var exp(const Var& x) { return unary("exp", kernel::UnaryOp::kExp, x); }
Var log(const Var& x) { return unary("log", kernel::UnaryOp::kLog, x); }
Var tanh(const Var& x) { return unary("tanh", kernel::UnaryOp::kTanh, x); }
Var soft_cap(const Var& x, float cap) { return cap == 0 ? x : cap * tanh(x / cap); }
Var sigmoid(const Var& x) { return unary("sigmoid", kernel::UnaryOp::kSigmoid, x); }
Var sqrt(const Var& x) { return unary("sqrt", kernel::UnaryOp::kSqrt, x); }
Var log_sigmoid(const Var& x) { return unary("log_sigmoid", kernel::UnaryOp::kLogSigmoid, x); }
Var silu(const Var& x) { return x * sigmoid(x); }

Var activation(Activation kind, const Var& x, const Var& bias) {
  check_real("activation", x);
  const int64_t width = x.shape()[-1];
  check_vector("activation", "bias", bias, width);
  check(!is_gated(kind) || width % 2 == 0,
        "activation: a gated kind reads [gate | up], so the width cannot be {}", width);
  const kernel::BiasActivation call{kind, x.value(), bias.value()};
  const Tensor y =
      Tensor::empty(x.shape().with(-1, is_gated(kind) ? width / 2 : width), call.x.dtype());
  kernels().activation(call, y);
  return apply_op({"activation", {x, bias}, kind}, y, [call](const Gradients& g) {
    const Tensor dx = reuse_or_allocate(g.output(), call.x.shape(), call.x.dtype());
    kernels().activation_backward(call, g.output(), {dx}, g.input(1));
    g.add(0, dx);
  });
}

}  // namespace tapeformer
