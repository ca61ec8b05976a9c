// The ops, and ops written in Python.

#include "autograd/ops.h"

#include "autograd/gradient_check.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "train/python/bindings.h"

namespace tapeformer::python {
namespace {

using Absent = std::optional<Var>;

template <Activation kKind>
Var activate(const Var& x) {
  return activation(kKind, x);
}

// On [batch, length, heads, head size], as hooks see them. The kernel wants the heads side by side.
Var attend(const Var& queries, const Var& keys, const Var& values, bool causal,
           std::optional<float> scale, int64_t window) {
  const Shape &q = queries.shape(), &k = keys.shape();
  check(q.rank() == 4 && k.rank() == 4 && k == values.shape() && q[3] == k[3] && window >= 0,
        "attention: needs [batch, length, heads, head size], the same for keys and values, and a "
        "window of 0 or more. It got {}, {} and {}",
        q, k, values.shape());
  const auto packed = [](const Var& x) {
    return reshape(cast(x, Precision::operands()),
                   {x.shape()[0], x.shape()[1], x.shape()[2] * x.shape()[3]});
  };
  const AttentionOptions options{{q[2], k[2], q[3]},
                                 scale.value_or(1 / std::sqrt(static_cast<float>(q[3]))),
                                 {.causal = causal, .window = window}};
  const Var keys_values = concat({packed(keys), packed(values)}, -1);
  return reshape(attention(packed(queries), keys_values, options), q);
}

// `backward` takes the result's gradient, and returns one for each input, or None.
Var custom_op(const std::string& name, const std::vector<Operand>& given, const Operand& result,
              nb::handle backward) {
  Op op{name, Given<std::vector<Var>>::convert(given)};
  const size_t count = op.inputs.size();
  return apply_op(
      op, var_of(result).value(),
      [name, count, held = SharedPyObject(backward)](const Gradients& g) {
        const nb::gil_scoped_acquire locked;
        const nb::object returned =
            PythonListener::call_within_step(held.get(), nb::cast(array_of(g.output())));
        const nb::tuple all = nb::isinstance<nb::tuple>(returned) ? nb::borrow<nb::tuple>(returned)
                                                                  : nb::make_tuple(returned);
        check(all.size() == count, "{}: backward returned {} gradient(s) for {} input(s)", name,
              all.size(), count);
        for (size_t i = 0; i < count; ++i) {
          if (!all[i].is_none()) g.add(i, var_of(all[i]).value());
        }
      });
}

}  // namespace

void bind_ops(nb::module_& module) {
  using Unary = Var (*)(const Var&);
  module.def("exp", released(Unary(exp)), "x"_a, "e to the power of each value.")
      .def("log", released(Unary(log)), "x"_a, "The natural logarithm.")
      .def("tanh", released(Unary(tanh)), "x"_a, "The hyperbolic tangent.")
      .def("sigmoid", released(sigmoid), "x"_a, "1 / (1 + exp(-x)).")
      .def("softmax", released(softmax), "x"_a, "Along the last axis.")
      .def("log_softmax", released(log_softmax), "x"_a,
           "log(softmax(x)) along the last axis, in f32. It is finite for all finite x.")
      .def("log_sigmoid", released(log_sigmoid), "x"_a,
           "log(sigmoid(x)), in f32. It is finite for all finite x.")
      .def("relu", released(activate<Activation::kRelu>), "x"_a, "max(x, 0).")
      .def("gelu", released(activate<Activation::kGelu>), "x"_a, "The exact GELU.")
      .def("gelu_tanh", released(activate<Activation::kGeluTanh>), "x"_a,
           "GELU as GPT-2 approximates it.")
      .def("swiglu", released(activate<Activation::kSwiGlu>), "x"_a,
           "silu(gate) * up, where the last axis is [gate | up]. The result is half as wide.")
      .def("concat", released(concat), "parts"_a, "axis"_a = -1, "Joins Vars along an axis.");
  module.def(
      "linear", released(+[](const Var& x, const Var& weight, const Absent& bias) {
        return linear(x, weight, *bias);
      }),
      "x"_a, "weight"_a, "bias"_a = nb::none(),
      "x [..., inputs] times the transpose of weight [outputs, inputs], plus bias [outputs].");
  module.def("embedding",
             released(+[](const Var& table, const Tensor& ids) { return embedding(table, ids); }),
             "table"_a, "ids"_a, "The row of table [rows, width] for each id.");
  module.def(
      "norm",
      released(+[](const Var& x, const Absent& gain, const Absent& bias, bool rms, float eps) {
        return norm(x, *gain ? *gain : Var(Tensor::full({x.value().columns()}, 1)), *bias,
                    {rms ? NormKind::kRmsNorm : NormKind::kLayerNorm, eps});
      }),
      "x"_a, "gain"_a = nb::none(), "bias"_a = nb::none(), nb::kw_only(), "rms"_a = false,
      "eps"_a = 1e-5, "LayerNorm, or RMSNorm, over the last axis.");
  module.def(
      "attention", released(attend), "queries"_a, "keys"_a, "values"_a, nb::kw_only(),
      "causal"_a = false, "scale"_a = nb::none(), "window"_a = 0,
      "softmax(scale Q K') V in each head, on [batch, length, heads, head size]. There may be "
      "fewer heads of keys than of queries. The scale is 1 / sqrt(head size) unless given.");
  module.def(
      "cross_entropy", released(+[](const Var& logits, const Tensor& targets, float smoothing) {
        return cross_entropy(logits, targets, {smoothing});
      }),
      "logits"_a, "targets"_a, "label_smoothing"_a = 0.0,
      "The loss of each row of logits [..., classes], in nats. It is 0 where the target is -1.");
  module.def("add_loss", released(add_loss), "loss"_a, "weight"_a = 1.0,
             "Makes the backward pass act as if weight * loss had been added to the main loss.");
  module.def("custom_op", custom_op);
  module.def(
      "gradient_error",
      [](const nb::typed<nb::callable, Var()>& function, const std::vector<Var>& leaves) {
        return gradient_error([&] { return var_of(function()); }, leaves);
      },
      "function"_a, "leaves"_a,
      "Compares the tape's gradients of function() with finite differences, and returns the "
      "largest relative error of any leaf. A right gradient gives about 1e-3 or less.");
}

}  // namespace tapeformer::python
