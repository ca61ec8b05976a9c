#include "train/formats/modeling/torch_ops.h"

#include <fmt/args.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "autograd/ops.h"
#include "core/check.h"
#include "train/formats/modeling/python_code.h"

namespace tapeformer {
namespace {

using enum TorchExpression::Binding;

std::string python_tuple(const CodeLines& items) {
  return fmt::format("({}{})", fmt::join(items, ", "), items.size() == 1 ? "," : "");
}

// The operators of ONNX that a custom op's form may use. {0} is the first input, {alpha} is that
// attribute, and the number is its default.
std::pair<std::string, float> form_in_torch(const std::string& name) {
  static const std::map<std::string, std::string> functions = {
      {"Abs", "abs"},         {"Add", "add"},        {"Atan", "atan"},
      {"Ceil", "ceil"},       {"Cos", "cos"},        {"Cosh", "cosh"},
      {"Div", "div"},         {"Equal", "eq"},       {"Erf", "erf"},
      {"Exp", "exp"},         {"Floor", "floor"},    {"Greater", "gt"},
      {"Identity", "clone"},  {"Less", "lt"},        {"Log", "log"},
      {"MatMul", "matmul"},   {"Max", "maximum"},    {"Min", "minimum"},
      {"Mul", "mul"},         {"Neg", "neg"},        {"Pow", "pow"},
      {"Relu", "relu"},       {"Round", "round"},    {"Reciprocal", "reciprocal"},
      {"Sigmoid", "sigmoid"}, {"Sign", "sign"},      {"Sin", "sin"},
      {"Sinh", "sinh"},       {"Sqrt", "sqrt"},      {"Sub", "sub"},
      {"Tan", "tan"},         {"Tanh", "tanh"},      {"Where", "where"},
      {"Clip", "clamp"},      {"LessOrEqual", "le"}, {"GreaterOrEqual", "ge"}};
  static const std::map<std::string, std::pair<std::string, float>> others = {
      {"Softplus", {"F.softplus({0})", 0}},
      {"Softsign", {"F.softsign({0})", 0}},
      {"Softmax", {"torch.softmax({0}, -1)", 0}},
      {"Elu", {"F.elu({0}, {alpha})", 1}},
      {"LeakyRelu", {"F.leaky_relu({0}, {alpha})", 0.01F}}};
  if (functions.contains(name)) return {"torch." + functions.at(name) + "({0})", 0};
  return others.contains(name) ? others.at(name) : std::pair("", 0.0F);
}

class StepPrinter {
 public:
  StepPrinter(const RecordedStep& step, const TorchScope& scope)
      : step_(step), op_(step.op), scope_(scope) {}

  TorchExpression print() const {
    static const std::map<std::string, std::pair<const char*, TorchExpression::Binding>> infix = {
        {"add", {"+", kSum}},
        {"subtract", {"-", kSum}},
        {"multiply", {"*", kProduct}},
        {"divide", {"/", kProduct}}};
    if (op_ == "identity") return scope_.value(step_.inputs[0]);
    if (infix.contains(op_)) return binary(infix.at(op_).first, infix.at(op_).second);
    if (op_ != "compare") return {general_op()};
    constexpr std::array kSigns = {"<", "<=", ">", ">=", "==", "!="};  // as Comparison
    return binary(kSigns.at(step_.whole("kind")), kComparison);
  }

 private:
  const RecordedStep& source(size_t input) const { return scope_.pass[step_.inputs.at(input)]; }
  bool has(size_t input) const { return step_.inputs.at(input) != kNoStep; }
  std::string in(size_t input) const {
    return has(input) ? scope_.value(step_.inputs[input]).code : "None";
  }
  std::string atom(size_t input) const { return scope_.value(step_.inputs.at(input)).as(kAtom); }
  // The inputs from `first` up to `end`, without absent ones at the end.
  CodeLines inputs(size_t first, size_t end) const {
    CodeLines all;
    while (end > first && !has(end - 1)) --end;
    for (size_t input = first; input < end; ++input) all.push_back(in(input));
    return all;
  }
  std::string call(const std::string& function, CodeLines arguments,
                   const CodeLines& more = {}) const {
    arguments.insert(arguments.end(), more.begin(), more.end());
    return fmt::format("{}({})", function, fmt::join(arguments, ", "));
  }
  // On all the inputs.
  std::string applied(const std::string& function, const CodeLines& more = {}) const {
    return call(function, inputs(0, step_.inputs.size()), more);
  }
  std::string whole(const char* key) const { return std::to_string(step_.whole(key)); }
  std::string named(const char* key) const { return fmt::format("{}={}", key, step_.whole(key)); }
  std::string setting(const char* key) const {
    return key + ("=" + marked_setting({key, python_float(step_.number(key))}));
  }

  bool is_number(size_t input) const {
    return source(input).op == "constant" && source(input).rank() == 0 &&
           !source(input).is_integral;
  }
  TorchExpression number_or_value(size_t input) const {
    if (!is_number(input)) return scope_.value(step_.inputs[input]);
    return {marked_setting(
        {op_ == "multiply" ? "factor" : "number", python_float(source(input).values.item())})};
  }

  TorchExpression binary(const char* sign, TorchExpression::Binding binding) const {
    const TorchExpression left = is_number(1) ? scope_.value(step_.inputs[0]) : number_or_value(0);
    const auto tighter = static_cast<TorchExpression::Binding>(binding + 1);
    return {fmt::format("{} {} {}", left.as(std::max(binding, kSum)), sign,
                        number_or_value(1).as(tighter)),
            binding};
  }

  std::string size(const SymbolicSize& size) const {
    if (!size.is_known) return "-1";
    const std::array<std::string, kDimensions> names = {
        "batch.size", "batch.length", "batch.past",
        scope_.in_encoder ? "batch.length" : "batch.source.length"};
    std::string sum;
    const auto add = [&](int64_t factor, const std::string& name) {
      if (factor == 0) return;
      sum += sum.empty() ? (factor < 0 ? "-" : "") : factor < 0 ? " - " : " + ";
      const std::string count = std::to_string(std::abs(factor));
      sum += name.empty() ? count : count == "1" ? name : count + " * " + name;
    };
    if (size.owner != kNoStep)
      add(1, fmt::format("{}.shape[{}]", scope_.value(size.owner).as(kAtom), size.axis));
    for (const Dimension dimension : {kBatchSize, kPastLength, kLength, kSourceLength})
      add(size.factors[dimension], names[dimension]);
    add(size.constant, "");
    return sum.empty() ? "0" : sum;
  }
  CodeLines sizes() const {
    CodeLines all;
    for (const SymbolicSize& each : step_.sizes) all.push_back(size(each));
    return all;
  }

  std::string reshape() const {
    const std::vector<SymbolicSize>&before = source(0).shape, &after = step_.sizes;
    const auto lacks_a_one = [](const std::vector<SymbolicSize>& shorter,
                                std::vector<SymbolicSize> longer, int axis) {
      if (longer[axis] != SymbolicSize{1}) return false;
      longer.erase(longer.begin() + axis);
      return longer == shorter && std::ranges::all_of(shorter, &SymbolicSize::is_known);
    };
    for (int axis = 0; axis < std::max(std::ssize(before), std::ssize(after)); ++axis) {
      if (after.size() > before.size() && lacks_a_one(before, after, axis))
        return fmt::format("{}.unsqueeze({})", atom(0), axis);
      if (after.size() < before.size() && lacks_a_one(after, before, axis))
        return fmt::format("{}.squeeze({})", atom(0), axis);
    }
    return atom(0) + ".reshape" + (after.empty() ? "(())" : python_tuple(sizes()));
  }

  std::string slice() const {
    const int64_t axis = step_.whole("axis");
    std::string before = axis > 1 && axis == step_.rank() - 1 ? "..., " : "";
    for (int64_t i = 0; i < axis && !before.starts_with("..."); ++i) before += ":, ";
    const bool is_open = step_.sizes[1].constant == kToTheEnd;
    return fmt::format("{}[{}{}:{}]", atom(0), before, size(step_.sizes[0]),
                       is_open ? "" : size(step_.sizes[1]));
  }

  std::string reduction() const {
    CodeLines axes;
    for (int64_t axis = step_.whole("first"); axis < step_.whole("second"); ++axis)
      axes.push_back(std::to_string(axis));
    return fmt::format("{}.{}({})", atom(0), op_, axes.size() == 1 ? axes[0] : "");
  }

  // Each of the next four hands on the ops that it does not know.
  std::string general_op() const {
    static const std::map<std::string, std::string> functions = {
        {"exp", "torch.exp"},   {"log", "torch.log"},         {"tanh", "torch.tanh"},
        {"sqrt", "torch.sqrt"}, {"sigmoid", "torch.sigmoid"}, {"log_sigmoid", "F.logsigmoid"},
        {"matmul", "matmul"},   {"linear", "linear"},         {"embedding", "embedding"}};
    if (functions.contains(op_)) return applied(functions.at(op_));
    if (op_ == "softmax" || op_ == "log_softmax") return fmt::format("{}.{}(-1)", atom(0), op_);
    if (op_ == "detach") return atom(0) + ".detach()";
    if (op_ == "cast") return atom(0) + (step_.is_integral ? ".long()" : ".float()");
    if (op_ == "reshape") return reshape();
    if (op_ == "slice") return slice();
    if (op_ == "sum" || op_ == "mean") return reduction();
    if (op_ == "cumsum") return call(atom(0) + ".cumsum", {whole("axis")});
    if (op_ == "transpose") return call(atom(0) + ".transpose", {whole("first"), whole("second")});
    if (op_ == "gather") return call(atom(0) + ".gather", {whole("axis"), atom(1) + ".long()"});
    if (op_ == "top_k" || op_ == "top_k_mask") return applied(op_, {whole("k")});
    if (op_ == "concat")
      return call("torch.cat", {python_list(inputs(0, step_.inputs.size()), 3), whole("axis")});
    if (op_ == "where") {
      const std::string condition = source(0).op == "compare" ? in(0) : atom(0) + " != 0";
      return call("torch.where", {condition, number_or_value(1).code, number_or_value(2).code});
    }
    return made_op();
  }

  std::string made_op() const {
    const CodeLines on_device = {"device=batch.device"};
    if (op_ == "size") return call("torch.tensor", sizes(), on_device);
    if (op_ == "full") {
      const std::string value =
          step_.is_integral ? whole("value") : python_float(step_.number("value"));
      return call("torch.full", {python_tuple(sizes()), value}, on_device);
    }
    if (op_ == "arange") {
      const CodeLines range = sizes();
      if (range[0] == "0") return call("torch.arange", {range[1]}, on_device);
      return call("torch.arange", {range[0], range[0] + " + " + range[1]}, on_device);
    }
    if (op_ == "shifted") return fmt::format("({} + {}).clamp(min=0)", atom(0), sizes()[0]);
    if (op_ == "relative_buckets") return applied(op_, sizes());
    if (op_ == "keep") return fmt::format("batch.keep(lambda: {})", in(0));
    if (op_ == "cache")
      return fmt::format("batch.cache({}{})", in(0), has(1) ? ", hide_padding=True" : "");
    return op_ == "onnx_node" || op_ == "onnx_integers" ? custom_op() : layer_op();
  }

  std::string layer_op() const {
    const size_t last = step_.inputs.size() - 1;
    if (op_ == "activation") {
      // As Activation.
      constexpr std::array kFunctions = {"F.relu", "F.gelu", "gelu_tanh",  "F.relu",
                                         "swiglu", "geglu",  "geglu_exact"};
      const bool squares = static_cast<Activation>(step_.whole("kind")) == Activation::kReluSquared;
      return applied(kFunctions.at(step_.whole("kind"))) + (squares ? ".square()" : "");
    }
    if (op_ == "norm") return applied(norm_name(), {setting("eps")});
    if (op_ == "mix")
      return call(op_, {python_list(inputs(0, last), 3), in(last)}, {named("width")});
    if (op_ == "sinkhorn") return applied(op_, {named("size"), named("rounds")});
    if (op_ == "windows") return applied(op_, {named("width"), named("stride")});
    if (op_ == "take_rows") return applied(op_, {whole("column")});
    if (op_ == "put_rows") return call(op_, {python_list(inputs(0, last), 2), in(last)});
    if (op_ != "pool") return attention_op();
    const auto kind = static_cast<Pooling>(step_.whole("kind"));
    if (kind == Pooling::kFirst) return atom(0) + "[:, 0]";
    return applied(kind == Pooling::kMean ? "mean_token" : "last_token");
  }

  std::string norm_name() const { return step_.whole("rms") != 0 ? "rms_norm" : "layer_norm"; }

  std::string attention_op() const {
    CodeLines more;
    if (op_ != "attention_range")
      more = {"heads=" + python_tuple({whole("heads"), whole("key_heads"), whole("head_size")})};
    if (op_ == "query_key_norm") {
      more.insert(more.end(), {"norm=" + norm_name(), setting("eps")});
      return applied(op_, more);
    }
    if (op_ == "rope") {
      more.push_back(setting("base"));
      CodeLines scaling;
      for (const char* key : {"factor", "low", "high", "original_context"})
        scaling.push_back(python_float(step_.number(key)));
      if (step_.number("factor") != 1) more.push_back("scaling=" + python_tuple(scaling));
      if (step_.number("fraction") != 1)
        more.push_back("fraction=" + python_float(step_.number("fraction")));
      return applied(op_, more);
    }
    check(op_ == "attention" || op_ == "attention_range", "the op {} has no form in PyTorch", op_);
    if (op_ == "attention") more.push_back(setting("scale"));
    if (op_ == "attention" && step_.number("cap") != 0) more.push_back(setting("cap"));
    if (!step_.sizes.empty()) more.push_back("first=" + sizes()[0]);
    if (step_.whole("causal") != 0) more.emplace_back("causal=True");
    if (scope_.has_windows) more.push_back("window=" + marked_setting({"window", whole("window")}));
    size_t input = 2;
    for (const char* name : {"bias", "mask", "starts", "ends", "prefix"}) {
      if (has(input)) more.push_back(fmt::format("{}={}", name, in(input)));
      ++input;
    }
    return call(op_, inputs(0, 2), more);
  }

  std::string custom_op() const {
    auto [form, alpha] = form_in_torch(step_.onnx_operator);
    for (const auto& [key, value] : step_.onnx_attributes) {
      const auto* number = std::get_if<float>(&value);
      if (key != "alpha" || number == nullptr) form.clear();
      if (number != nullptr) alpha = *number;
    }
    const bool is_variadic = step_.onnx_operator == "Max" || step_.onnx_operator == "Min";
    if (form.empty() || (is_variadic && step_.inputs.size() != 2)) {
      refuse(
          "the ONNX form of the op {} has {}, which we cannot write in PyTorch. Build the op from "
          "the built-in ones, or give it a form of ONNX's elementwise operators",
          step_.name, op_ == "onnx_node" ? "this use of " + step_.onnx_operator : "integers");
    }
    return fmt::format(fmt::runtime(form),
                       fmt::format("{}", fmt::join(inputs(0, step_.inputs.size()), ", ")),
                       fmt::arg("alpha", python_float(alpha)));
  }

  const RecordedStep& step_;
  const std::string& op_;
  const TorchScope& scope_;
};

}  // namespace

TorchExpression torch_expression(const RecordedStep& step, const TorchScope& scope) {
  return StepPrinter(step, scope).print();
}

std::string torch_input(const RecordedStep& input, bool in_encoder) {
  return (input.whole("source") != 0 && !in_encoder ? "batch.source." : "batch.") + input.name;
}

std::optional<std::string> torch_literal(const Tensor& constant) {
  constexpr int64_t kMostValues = 8;
  CodeLines values, shape;
  for (const int64_t size : constant.shape()) shape.push_back(std::to_string(size));
  const auto take = [&](const auto& all, const auto& text_of) {
    const bool is_uniform = std::ranges::adjacent_find(all, std::not_equal_to()) == all.end();
    if (!is_uniform && constant.elements() > kMostValues) return;
    for (size_t i = 0; i < (is_uniform ? 1 : all.size()); ++i)
      values.push_back(text_of(all.empty() ? 0 : all[i]));
  };
  if (constant.dtype() == DType::kI32) {
    take(constant.ints(), [](int32_t value) { return std::to_string(value); });
  } else {
    take(constant.to_vector(), python_float);
  }
  if (values.empty()) return std::nullopt;
  if (shape.empty()) return fmt::format("torch.tensor({}, device=batch.device)", values[0]);
  if (values.size() == 1)
    return fmt::format("torch.full({}, {}, device=batch.device)", python_tuple(shape), values[0]);
  return fmt::format("torch.tensor([{}], device=batch.device){}", fmt::join(values, ", "),
                     shape.size() > 1 ? ".reshape" + python_tuple(shape) : "");
}

std::string noun_for(const RecordedStep& step) {
  static const std::map<std::string, std::string> nouns = {{"activation", "activated"},
                                                           {"arange", "places"},
                                                           {"attention", "attended"},
                                                           {"attention_range", "bias"},
                                                           {"cache", "cached"},
                                                           {"compare", "condition"},
                                                           {"concat", "joined"},
                                                           {"embedding", "rows"},
                                                           {"full", "filled"},
                                                           {"keep", "kept"},
                                                           {"linear", "projected"},
                                                           {"matmul", "product"},
                                                           {"mix", "mixed"},
                                                           {"norm", "normed"},
                                                           {"pool", "pooled"},
                                                           {"put_rows", "routed"},
                                                           {"sigmoid", "gates"},
                                                           {"softmax", "weights"},
                                                           {"sum", "total"},
                                                           {"top_k", "indices"},
                                                           {"top_k_mask", "chosen"},
                                                           {"sinkhorn", "balanced"},
                                                           {"where", "selected"},
                                                           {"relative_buckets", "buckets"}};
  const auto found = nouns.find(step.op);
  return found == nouns.end() ? "" : found->second;
}

}  // namespace tapeformer
