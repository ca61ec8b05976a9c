// LayerNorm and RMSNorm: alone, after a residual add, and on queries and keys.

#include "autograd/ops/support.h"

namespace tapeformer {
namespace {

// The norm of `groups` runs of columns in each row of x, from `first_column` on.
kernel::Norm plan(std::string_view op, const Tensor& x, int64_t first_column, int64_t width,
                  int64_t groups, const Var& gain, const Var& bias, const NormOptions& options) {
  check(static_cast<bool>(gain), "{}: needs a gain", op);
  check(options.kind != NormKind::kDynamicTanh, "{}: for Dynamic Tanh, use a LayerNorm module", op);
  check_vector(op, "gain", gain, width);
  check_vector(op, "bias", bias, width);
  return {options,
          first_column,
          groups,
          x,
          gain.value(),
          bias.value(),
          Tensor::empty({x.rows(), groups, 2})};
}

void copy_values(const Heads& heads, const Tensor& from, const Destination& to) {
  const int64_t first = heads.query_width() + heads.key_width();
  kernels().copy({from.shape().with(-1, heads.key_width()), contiguous(from, first),
                  contiguous(to.tensor, first), to.add});
}

}  // namespace

Var norm(const Var& x, const Var& gain, const Var& bias, const NormOptions& options) {
  check_real("norm", x);
  kernel::Norm call = plan("norm", x.value(), 0, x.shape()[-1], 1, gain, bias, options);
  call.options.stream_scale = 1;
  const Tensor y = Tensor::empty(x.shape(), options.dtype);
  kernels().norm(call, {.y = y});
  return apply_op({"norm", {x, gain, bias}, options}, y, [call](const Gradients& g) {
    kernels().norm_backward(
        call, {.y = g.output(), .stream = g.input(0), .gain = g.input(1), .bias = g.input(2)});
  });
}

SumAndNorm add_norm(const Var& stream, const Var& branch, const Var& gain, const Var& bias,
                    const NormOptions& options) {
  check_real("add_norm", stream);
  check_real("add_norm", branch);
  check(stream.shape() == branch.shape(), "add_norm: the stream is {} but the branch is {}",
        stream.shape(), branch.shape());
  const kernel::Norm call = plan("add_norm", Tensor::empty(stream.shape()), 0, stream.shape()[-1],
                                 1, gain, bias, options);
  const Tensor y = Tensor::empty(stream.shape(), options.dtype);
  kernels().norm(call, {stream.value(), branch.value(), y});
  // Where the stream's and the branch's gradients are the same bits, they share one buffer.
  const bool shared = options.stream_scale == 1 && branch.value().dtype() == DType::kF32;
  const std::vector<Var> results =
      apply_op({"add_norm", {stream, branch, gain, bias}, options}, {call.x, y},
               [call, shared](const Gradients& g) {
                 const Tensor dstream =
                     reuse_or_allocate(g.output(g.output(0) ? 0 : 1), call.x.shape(), DType::kF32);
                 const Tensor dy = g.output(1) ? g.output(1) : Tensor::zeros(call.x.shape());
                 const Destination dbranch = shared ? Destination() : g.input(1);
                 const Destination dgain = g.input(2);
                 const Destination dbias = g.input(3);
                 kernels().norm_backward(call, {dy, g.output(0), {dstream}, dbranch, dgain, dbias});
                 g.add(0, dstream);
                 if (shared) g.add(1, dstream);
               });
  return {results[0], results[1]};
}

Var query_key_norm(const Var& packed, const Heads& heads, const Var& query_gain,
                   const Var& key_gain, const NormOptions& options) {
  constexpr std::string_view kName = "query_key_norm";
  check_real(kName, packed);
  check(packed.shape()[-1] == heads.packed_width(), "{}: these heads need {} columns, not {}",
        kName, heads.packed_width(), packed.shape());
  const auto part = [&](int64_t first_column, int64_t columns, const Var& gain) {
    const int64_t width = gain.shape() == Shape{heads.size} ? heads.size : columns;
    return plan(kName, packed.value(), first_column, width, columns / width, gain, {},
                {options.kind, options.epsilon});
  };
  const std::array calls = {part(0, heads.query_width(), query_gain),
                            part(heads.query_width(), heads.key_width(), key_gain)};
  const Tensor y = empty_like(packed.value());
  for (const kernel::Norm& call : calls) kernels().norm(call, {.y = y});
  copy_values(heads, packed.value(), {y});
  return apply_op({kName, {packed, query_gain, key_gain}, QueryKeyNormAttributes{heads, options}},
                  y, [=](const Gradients& g) {
                    const Destination dx = g.input(0);
                    for (size_t i = 0; i < calls.size(); ++i) {
                      kernels().norm_backward(
                          calls[i], {.y = g.output(), .stream = dx, .gain = g.input(i + 1)});
                    }
                    if (dx) copy_values(heads, g.output(), dx);
                  });
}

}  // namespace tapeformer
