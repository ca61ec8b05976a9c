// The ops, and ops written in Python.

#include "autograd/ops.h"

#include <algorithm>
#include <cmath>

#include "autograd/gradient_check.h"
#include "autograd/onnx_builder.h"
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

// Masks and indices stay integers if all the parts are.
Var joined_parts(const std::vector<Operand>& given, int axis) {
  const bool integral =
      std::ranges::any_of(given, [](nb::handle x) { return nb::isinstance<Var>(x); }) &&
      std::ranges::all_of(given, holds_integers);
  std::vector<Var> parts;
  parts.reserve(given.size());
  for (const Operand& part : given) parts.push_back(integral ? mask_of(part) : var_of(part));
  const nb::gil_scoped_release unlocked;
  return concat(parts, axis);
}

Var rotated(const Operand& given, const std::optional<Integers>& positions, double base) {
  const Var x = var_of(given);
  const Shape& shape = x.shape();
  check(shape.rank() == 4, "rope: needs [batch, length, heads, head size], not {}", shape);
  check(base > 0, "rope: the base must be above 0, not {}", base);
  RopeOptions options{{shape[2], 0, shape[3]}, base};
  if (positions) options.positions = integers_of(*positions);
  const nb::gil_scoped_release unlocked;
  const Shape& given_shape = options.positions.shape();
  if (given_shape == Shape{shape[1]} || (given_shape == Shape{1, shape[1]} && shape[0] > 1)) {
    const Var rows(Tensor::zeros({shape[0], 1}));
    options.positions = cast(rows + cast(Var(options.positions), DType::kF32), DType::kI32).value();
  }
  return rope(x, options);
}

// What a Python op's ONNX form adds its nodes to. ops.OnnxGraph wraps it.
struct LentGraph {
  OnnxBuilder* builder;

  OnnxBuilder& get() const {
    check(builder != nullptr, "an ONNX graph can be used only while the op's `onnx` function runs");
    return *builder;
  }
};

// `form` takes a LentGraph and the inputs' names, and returns the result's. It may be None.
OnnxForm onnx_form_of(const std::string& name, nb::handle form) {
  return [name, form](OnnxBuilder& graph, const std::vector<std::string>& inputs) {
    const nb::gil_scoped_acquire locked;
    if (form.is_none())
      refuse("the op {} has no ONNX form. Give it one, with ops.custom(onnx=...)", name);
    const nb::object lent = nb::cast(LentGraph{&graph});
    const std::shared_ptr<void> at_exit(
        nullptr, [&](void*) { nb::cast<LentGraph&>(lent).builder = nullptr; });
    return std::vector{nb::cast<std::string>(form(lent, inputs))};
  };
}

// `backward` takes the result's gradient, and returns one for each input, or None.
Var custom_op(const std::string& name, const std::vector<Operand>& given, const Operand& result,
              nb::handle backward, nb::handle onnx) {
  const Op op{name, Given<std::vector<Var>>::convert(given), {}, onnx_form_of(name, onnx)};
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

void bind_selections(nb::module_& module) {
  module.def("where", released(where), "condition"_a, "a"_a, "b"_a,
             "a where the condition holds, and b elsewhere. All three broadcast. The values that "
             "are not chosen may be infinite or NaN.");
  module.def("maximum", released(maximum), "a"_a, "b"_a,
             "The larger of each pair, with broadcasting.");
  module.def("minimum", released(minimum), "a"_a, "b"_a,
             "The smaller of each pair, with broadcasting.");
  module.def("clamp",
             released(+[](const Var& x, std::optional<float> low, std::optional<float> high) {
               return clamp(x, low.value_or(-INFINITY), high.value_or(INFINITY));
             }),
             "x"_a, "min"_a = nb::none(), "max"_a = nb::none(),
             "x, limited to [min, max]. The gradient is 0 outside those limits.");
  module.def("gather", released(gather), "x"_a, "indices"_a, "axis"_a = -1,
             "Picks values along an axis: for the last of two, result[i, j] = x[i, indices[i, j]]. "
             "The indices have the shape of x, except along that axis, and the result has theirs.");
  module.def("top_k", released(+[](const Var& x, int64_t k) {
               const auto [values, indices] = top_k(x, k);
               return std::pair(values, indices);
             }),
             "x"_a, "k"_a,
             "The k largest values along the last axis, largest first, and their indices. Both are "
             "Vars of [..., k]. Ties go to the earlier index.");
}

void bind_custom_ops(nb::module_& module) {
  nb::class_<LentGraph>(module, "LentGraph")
      .def("node",
           [](const LentGraph& graph, const std::string& op, const std::vector<std::string>& inputs,
              const OnnxBuilder::Attributes& attributes,
              int count) { return graph.get().node_outputs(op, inputs, attributes, count); })
      .def("constant", [](const LentGraph& graph, const Operand& values) {
        return graph.get().constant(mask_of(values).value());
      });
  module.def("custom_op", custom_op, "name"_a, "inputs"_a, "result"_a, "backward"_a,
             "onnx"_a.none());
}

}  // namespace

void bind_ops(nb::module_& module) {
  bind_selections(module);
  bind_custom_ops(module);
  using Unary = Var (*)(const Var&);
  module.def("exp", released(Unary(exp)), "x"_a, "e to the power of each value.")
      .def("log", released(Unary(log)), "x"_a, "The natural logarithm.")
      .def("tanh", released(Unary(tanh)), "x"_a, "The hyperbolic tangent.")
      .def("sigmoid", released(sigmoid), "x"_a, "1 / (1 + exp(-x)).")
      .def("sqrt", released(Unary(sqrt)), "x"_a, "The square root.")
      .def("silu", released(silu), "x"_a, "x * sigmoid(x).")
      .def("softplus", released(softplus<>), "x"_a,
           "log(1 + exp(x)), in f32. It is finite for all finite x.")
      .def("cumsum", released(cumsum), "x"_a, "axis"_a = -1,
           "The running sums along an axis, in f32.")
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
      .def("concat", joined_parts, "parts"_a, "axis"_a = -1, "Joins Vars along an axis.");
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
  module.def("rope", rotated, "x"_a, "positions"_a = nb::none(), nb::kw_only(), "base"_a = 10000.0,
             "Rotary positions on [batch, length, heads, even head size]. In each head, the pair "
             "(i, i + size / 2) turns by position * base ** (-2 i / size). The positions are "
             "integers of [length] or [batch, length], and by default 0, 1, 2 and so on. In a "
             "block, use nn.Rope, which knows each token's position.");
  module.def(
      "cross_entropy", released(+[](const Var& logits, const Tensor& targets, float smoothing) {
        return cross_entropy(logits, targets, {smoothing});
      }),
      "logits"_a, "targets"_a, "label_smoothing"_a = 0.0,
      "The loss of each row of logits [..., classes], in nats. It is 0 where the target is -1.");
  module.def("add_loss", released(add_loss), "loss"_a, "weight"_a = 1.0,
             "Makes the backward pass act as if weight * loss had been added to the main loss.");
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
