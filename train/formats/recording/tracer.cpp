#include "train/formats/recording/tracer.h"

#include <algorithm>
#include <set>

#include "autograd/ops/support.h"
#include "nn/pooling.h"

namespace tapeformer {
namespace {

auto identity_of(const Tensor& tensor) {
  return std::tuple(static_cast<const void*>(TensorInternals::address(tensor)),
                    std::vector(tensor.shape().begin(), tensor.shape().end()), tensor.dtype());
}

using StepSettings = std::map<std::string, double>;

template <typename T>
double as_double(T value) {
  return static_cast<double>(value);
}

TracedOp traced(std::string_view op, std::vector<TracedInput> inputs, StepSettings settings = {},
                const Shape& shape = {}) {
  return {.step = {.op = std::string(op), .settings = std::move(settings)},
          .inputs = std::move(inputs),
          .shape = shape};
}

TracedInput number_input(float value) { return {.tensor = Tensor::full({}, value)}; }

StepSettings settings_of(const NormOptions& options) {
  return {{"rms", as_double(options.kind == NormKind::kRmsNorm)}, {"eps", options.epsilon}};
}

StepSettings settings_of(const Heads& heads) {
  return {{"heads", as_double(heads.queries)},
          {"key_heads", as_double(heads.keys)},
          {"head_size", as_double(heads.size)}};
}

}  // namespace

Heads heads_of(const RecordedStep& step) {
  return {step.whole("heads"), step.whole("key_heads"), step.whole("head_size")};
}

NormOptions norm_options_of(const RecordedStep& step) {
  return {step.whole("rms") != 0 ? NormKind::kRmsNorm : NormKind::kLayerNorm,
          static_cast<float>(step.number("eps"))};
}

RopeOptions rope_options_of(const RecordedStep& step) {
  return {.heads = heads_of(step),
          .base = step.number("base"),
          .scaling = {step.number("factor"), step.number("low"), step.number("high"),
                      step.number("original_context")},
          .fraction = step.number("fraction")};
}

// Takes down the nodes of a custom op's ONNX form as ops of the trace.
class Tracer::FormTracer : public OnnxBuilder {
 public:
  FormTracer(Tracer& tracer, std::string_view op) : tracer_(tracer), op_(op) {}

  Value name_for(const TracedInput& input) {
    if (input.is_absent()) return "";
    return values_.emplace(fmt::format("value_{}", values_.size()), input).first->first;
  }
  const TracedInput* find(const Value& name) const {
    const auto found = values_.find(name);
    return found == values_.end() ? nullptr : &found->second;
  }

  std::vector<Value> node_outputs(const std::string& op, const std::vector<Value>& inputs,
                                  const Attributes& attributes, int count) override {
    if (count < 1) refuse("an ONNX node has one output or more, not {}", count);
    TracedOp node = traced("onnx_node", {}, {{"outputs", count}});
    node.step.name = op_;
    node.step.onnx_operator = op;
    node.step.onnx_attributes = attributes;
    for (const Value& input : inputs) {
      if (!input.empty() && find(input) == nullptr)
        refuse("the input {} of a {} node is not in the graph", input, op);
      node.inputs.push_back(input.empty() ? TracedInput() : *find(input));
    }
    std::vector<Value> outputs;
    for (int output = 0; output < count; ++output) {
      node.step.settings["output"] = output;
      outputs.push_back(name_for(tracer_.add(node)));
    }
    return outputs;
  }
  Value number(float value) override { return name_for(number_input(value)); }
  Value integer(int64_t value) override { return wide_constant(value); }
  Value integers(const Integers& values) override { return wide_constant(values); }
  Value constant(const Tensor& values) override { return name_for({.tensor = values.clone()}); }

 private:
  Value wide_constant(const Attribute& value) {
    TracedOp constant = traced("onnx_integers", {});
    constant.step.name = op_;
    constant.step.onnx_attributes = {{"value", value}};
    return name_for(tracer_.add(constant));
  }

  Tracer& tracer_;
  std::string op_;
  std::map<Value, TracedInput> values_;
};

Tracer::Tracer(const Parameters& parameters, const Extent& extent) : trace_{extent} {
  for (const Parameter& parameter : parameters.all()) {
    TracedOp op = traced("parameter", {});
    op.step.name = parameter.spec().name;
    op.step.values = parameter.var().value();
    add(op, op.step.values);
  }
  const auto is_block = [](const Site& site) { return site.layer >= 0 && site.part.empty(); };
  block_marks_.read(Site::kInput, [=, this](const Site& site, const Var&) {
    if (is_block(site)) std::tie(block_, layer_) = std::pair(site.module, site.layer);
  });
  // To replace the stream makes the block carry out the addition that it would leave to the next.
  block_marks_.edit("*.output", [=, this](const Site& site, const Var& x) {
    if (!is_block(site)) return Var();
    block_.clear();
    layer_ = -1;
    return x;
  });
}

void Tracer::declare(const std::string& name, bool of_source, const Tensor& tensor) {
  if (!tensor) return;
  TracedOp op = traced("input", {}, {{"source", as_double(of_source)}});
  op.step.name = name;
  op.step.values = tensor;
  add(op, tensor);
}

TracedPass Tracer::finish(const Var& result) {
  add(traced("identity", {input_for(result.value())}), result.value());
  return std::move(trace_);
}

TracedInput Tracer::input_for(const Tensor& tensor) {
  if (!tensor) return {};
  if (decoder_ids_ && identity_of(tensor) == identity_of(decoder_ids_)) {
    trace_.memory = static_cast<StepId>(trace_.ops.size()) - 1;
    decoder_ids_ = {};
  }
  return known_.try_emplace(identity_of(tensor), Known{tensor, {.tensor = tensor}})
      .first->second.input;
}

TracedInput Tracer::add(TracedOp op) {
  op.step.block = block_;
  op.step.layer = layer_;
  trace_.ops.push_back(std::move(op));
  return {{static_cast<StepId>(trace_.ops.size()) - 1}};
}

TracedInput Tracer::add(TracedOp op, const Tensor& result) {
  op.shape = result.shape();
  op.step.is_integral = result.dtype() == DType::kI32;
  TracedInput made = add(std::move(op));
  bind(result, made);
  return made;
}

void Tracer::bind(const Tensor& tensor, const TracedInput& made) {
  TracedInput& input = known_.try_emplace(identity_of(tensor), Known{tensor}).first->second.input;
  input.makers.push_back(made.makers.back());
  if (tensor.dtype() == DType::kI32) input.tensor = tensor;
}

void Tracer::record(const Op& op, const std::vector<Var>& outputs) {
  if (outputs.empty() || (op.name == "hook" && !op.onnx)) return;
  Inputs in;
  for (const Var& input : op.inputs) in.push_back(input_for(input.value()));
  TracedOp own = traced(op.name, in);
  const std::string no_form =
      fmt::format("the op {} has no ONNX form. Give it one, in Op::onnx", op.name);
  try {
    if (op.onnx) return add_form(op, in, outputs);
    if (add_fused_op(op, in, outputs)) return;
    describe_general_op(op, own);
    if (own.step.op.empty() || outputs.size() > 1) own.refusal = no_form;
  } catch (const InputError& error) {
    own.refusal = error.what();
  } catch (const std::bad_any_cast&) {  // a custom op that has the name of a built-in one
    own.refusal = no_form;
  }
  own.step.op = op.name;
  for (const Var& output : outputs) add(own, output.value());
}

void Tracer::add_form(const Op& op, const Inputs& in, const std::vector<Var>& outputs) {
  FormTracer form(*this, op.name);
  std::vector<std::string> names;
  for (const TracedInput& input : in) names.push_back(form.name_for(input));
  names = op.onnx(form, names);
  if (names.size() != outputs.size() ||
      !std::ranges::all_of(names, [&](const std::string& name) { return form.find(name); }))
    refuse("the ONNX form of the op {} must return a value of the graph for each of its outputs",
           op.name);
  for (size_t i = 0; i < outputs.size(); ++i)
    add(traced("identity", {*form.find(names[i])}), outputs[i].value());
}

bool Tracer::add_fused_op(const Op& op, const Inputs& in, const std::vector<Var>& outputs) {
  if (in.empty()) return false;
  const Tensor& result = outputs.back().value();
  const Shape& shape = op.inputs[0].shape();
  if (op.name == "add_norm") {
    const auto options = std::any_cast<NormOptions>(op.attributes);
    TracedInput stream = in[0];
    if (options.stream_scale != 1)
      stream = add(traced("multiply", {number_input(options.stream_scale), stream}, {}, shape));
    const TracedInput sum = add(traced("add", {stream, in[1]}), outputs[0].value());
    add(traced("norm", {sum, in[2], in[3]}, settings_of(options)), result);
  } else if (op.name == "normed_linear") {
    const NormOptions options{NormKind::kRmsNorm, std::any_cast<float>(op.attributes)};
    const TracedInput normalised =
        add(traced("norm", {in[0], {}, {}}, settings_of(options), shape));
    add(traced("linear", {normalised, in[1], {}}), result);
  } else if (op.name == "activation") {
    const auto kind = std::any_cast<Activation>(op.attributes);
    TracedInput x = in[0];
    if (!in[1].is_absent()) {  // the bias goes back to the layer that it belongs to
      TracedOp biased = x.makers.empty() ? TracedOp() : trace_.ops[x.makers.back()];
      if (biased.step.op == "linear" && biased.inputs[2].is_absent()) {
        biased.inputs[2] = in[1];
      } else {
        biased = traced("add", {x, in[1]}, {}, shape);
      }
      x = add(biased);
    }
    add(traced("activation", {x}, {{"kind", as_double(kind)}}), result);
  } else if (op.name == "embedding") {
    const auto [ids, scale] = std::any_cast<EmbeddingAttributes>(op.attributes);
    const TracedInput rows = add(traced("embedding", {in[0], input_for(ids)}, {}, result.shape()));
    bind(result, scale == 1
                     ? rows
                     : add(traced("multiply", {rows, number_input(scale)}, {}, result.shape())));
  } else if (op.name == "cache") {
    // The result may be the whole store, with room for more tokens, and of the last columns only.
    const auto stored = std::any_cast<CacheAttributes>(op.attributes);
    TracedOp cache = traced("cache", in, {{"hides_padding", as_double(stored.hides_padding)}},
                            result.shape().with(1, stored.length));
    cache.step.name = stored.name;
    if (shape.rank() == 3 && shape[2] != result.columns()) {
      TracedOp columns = traced("slice", in, {{"axis", 2}}, shape.with(2, result.columns()));
      columns.numbers = {shape[2] - result.columns(), shape[2]};
      cache.inputs = {add(columns)};
    }
    bind(result, add(cache));
  } else {
    return false;
  }
  return true;
}

// Each of these three hands on to the next, and the last clears the name of an unknown op.
void Tracer::describe_general_op(const Op& op, TracedOp& traced) {
  static const std::map<std::string_view, size_t> plain_ops = {
      {"add", 2},    {"subtract", 2}, {"multiply", 2},    {"divide", 2},  {"matmul", 2},
      {"exp", 1},    {"log", 1},      {"tanh", 1},        {"sigmoid", 1}, {"log_sigmoid", 1},
      {"sqrt", 1},   {"softmax", 1},  {"log_softmax", 1}, {"detach", 1},  {"cast", 1},
      {"linear", 3}, {"where", 3},    {"reshape", 1}};
  StepSettings& settings = traced.step.settings;
  if (const auto plain = plain_ops.find(op.name); plain != plain_ops.end()) {
    if (plain->second != op.inputs.size()) traced.step.op.clear();
  } else if (op.name == "compare") {
    settings["kind"] = as_double(std::any_cast<Comparison>(op.attributes));  // never a "greater"
  } else if (op.name == "concat" || op.name == "cumsum") {
    settings["axis"] = std::any_cast<int>(op.attributes);
  } else if (op.name == "top_k" || op.name == "top_k_mask") {
    settings["k"] = as_double(std::any_cast<int64_t>(op.attributes));
  } else if (op.name == "gather") {
    const auto [indices, axis] = std::any_cast<GatherAttributes>(op.attributes);
    traced.inputs.push_back(input_for(indices));
    settings["axis"] = axis;
  } else if (op.name == "slice") {
    const auto [axis, begin, end] = std::any_cast<SliceAttributes>(op.attributes);
    settings["axis"] = axis;
    traced.numbers = {begin, end};
  } else if (op.name == "transpose" || op.name == "sum" || op.name == "mean") {
    std::tie(settings["first"], settings["second"]) =
        std::any_cast<std::pair<int, int>>(op.attributes);
  } else {
    describe_layer_op(op, traced);
  }
}

void Tracer::describe_layer_op(const Op& op, TracedOp& traced) {
  StepSettings& settings = traced.step.settings;
  if (op.name == "norm") {
    settings = settings_of(std::any_cast<NormOptions>(op.attributes));
  } else if (op.name == "mix") {
    settings["width"] = as_double(std::any_cast<int64_t>(op.attributes));
  } else if (op.name == "take_rows") {
    settings["column"] = as_double(std::any_cast<int64_t>(op.attributes));
  } else if (op.name == "sinkhorn") {
    const auto call = std::any_cast<kernel::Sinkhorn>(op.attributes);
    settings = {{"size", as_double(call.size)}, {"rounds", as_double(call.rounds)}};
  } else if (op.name == "pool") {
    const auto [lengths, kind] = std::any_cast<PoolAttributes>(op.attributes);
    settings["kind"] = as_double(kind);
  } else if (op.name == "windows") {
    const auto [width, stride] = std::any_cast<std::pair<int64_t, int64_t>>(op.attributes);
    settings = {{"width", as_double(width)}, {"stride", as_double(stride)}};
  } else if (op.name != "put_rows") {
    describe_attention_op(op, traced);
  }
}

void Tracer::describe_attention_op(const Op& op, TracedOp& traced) {
  StepSettings& settings = traced.step.settings;
  const auto describe_range = [&](const AttentionMask& mask) {
    settings.insert({{"causal", as_double(mask.causal)}, {"window", as_double(mask.window)}});
    traced.numbers = {mask.first_query};
    traced.inputs.resize(4);  // the last is for the mask of padding
    for (const Tensor& counts : {mask.key_starts, mask.key_lengths, mask.prefix_lengths})
      traced.inputs.push_back(input_for(counts));
  };
  if (op.name == "query_key_norm") {
    const auto [heads, options] = std::any_cast<QueryKeyNormAttributes>(op.attributes);
    settings = settings_of(heads);
    settings.merge(settings_of(options));
  } else if (op.name == "rope") {
    const auto options = std::any_cast<RopeOptions>(op.attributes);
    settings = settings_of(options.heads);
    settings.insert({{"base", options.base},
                     {"fraction", options.fraction},
                     {"factor", options.scaling.factor},
                     {"low", options.scaling.low},
                     {"high", options.scaling.high},
                     {"original_context", options.scaling.original_context}});
    traced.inputs.push_back(input_for(options.positions));
    traced.numbers = {options.first_position};
  } else if (op.name == "attention_range") {
    describe_range(std::any_cast<AttentionMask>(op.attributes));
  } else if (op.name == "attention") {
    const auto options = std::any_cast<AttentionOptions>(op.attributes);
    settings = settings_of(options.heads);
    settings.insert({{"scale", options.scale}, {"cap", options.cap}});
    describe_range(options.mask);
  } else {
    traced.step.op.clear();
  }
}

}  // namespace tapeformer
