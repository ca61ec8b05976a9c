#include "train/interop/onnx.h"

#include <cmath>
#include <map>
#include <numbers>

#include "autograd/ops/support.h"
#include "nn/positions.h"
#include "train/interop/onnx_graph.h"

namespace tapeformer {
namespace {

using Value = OnnxGraph::Value;
using Integers = OnnxGraph::Integers;

// The fused ops, spelt out in ONNX's. In a Reshape, 0 keeps a size, so batch and length stay free.
class Lowering {
 public:
  explicit Lowering(OnnxGraph& graph) : g_(graph) {}

  Value add(const Value& a, const Value& b) { return b.empty() ? a : g_.node("Add", {a, b}); }
  Value times(const Value& a, const Value& b) { return g_.node("Mul", {a, b}); }
  Value times(const Value& a, float factor) {
    return factor == 1 ? a : times(a, g_.number(factor));
  }

  // 0, 1, 2, ... along the second axis of x.
  Value places(const Value& x) {
    return g_.node(
        "Range",
        {g_.integer(0), g_.node("Gather", {g_.node("Shape", {x}), g_.integer(1)}), g_.integer(1)});
  }

  Value linear(const Value& x, const Value& weight, const Value& bias) {
    return add(g_.node("MatMul", {x, permuted(weight, {1, 0})}), bias);
  }

  Value norm(const Value& x, const Value& gain, const Value& bias, const NormOptions& options) {
    if (options.kind == NormKind::kLayerNorm) {
      return add(g_.node("LayerNormalization", {x, gain}, {{"epsilon", options.epsilon}}), bias);
    }
    const Value mean_square = g_.node("ReduceMean", {times(x, x)}, {{"axes", Integers{-1}}});
    return add(
        times(g_.node("Div", {x, g_.node("Sqrt", {add(mean_square, g_.number(options.epsilon))})}),
              gain),
        bias);
  }

  Value activation(Activation kind, const Value& x, int64_t width) {
    if (!is_gated(kind)) return function_of(kind, x);
    return times(function_of(kind, columns(x, 0, width / 2)), columns(x, width / 2, width));
  }

  Value query_key_norm(const Value& x, const std::array<Value, 2>& gains,
                       const std::array<int64_t, 2>& widths,
                       const QueryKeyNormAttributes& attributes) {
    const Heads& heads = attributes.heads;
    const Integers ends = {0, heads.query_width(), heads.query_width() + heads.key_width(),
                           heads.packed_width()};
    const auto part = [&](size_t i) {
      const Value runs = reshaped(columns(x, ends[i], ends[i + 1]), {0, 0, -1, widths[i]});
      return reshaped(norm(runs, gains[i], "", attributes.options), {0, 0, -1});
    };
    return joined({part(0), part(1), columns(x, ends[2], ends[3])});
  }

  Value rope(const Value& x, const RopeOptions& options) {
    const Heads& heads = options.heads;
    const int64_t half = heads.size / 2;
    Value& frequencies = frequencies_[options.base];
    if (frequencies.empty()) {
      std::vector<float> values;
      for (int64_t i = 0; i < half; ++i) {
        values.push_back(static_cast<float>(
            std::pow(options.base, -static_cast<double>(i) / static_cast<double>(half))));
      }
      frequencies = g_.weights(fmt::format("rope_{}", frequencies_.size()),
                               Tensor::from_floats({half}, values), true);
    }
    const Value angles =
        times(reshaped(g_.node("Cast", {places(x)}, {{"to", OnnxGraph::kFloat}}), {-1, 1, 1}),
              frequencies);
    const Value cosine = g_.node("Cos", {angles});
    const Value sine = g_.node("Sin", {angles});
    const int64_t rotated = heads.query_width() + heads.key_width();
    const Value by_head = reshaped(columns(x, 0, rotated), {0, 0, -1, heads.size});
    const Value a = columns(by_head, 0, half);
    const Value b = columns(by_head, half, heads.size);
    const Value turned = joined({g_.node("Sub", {times(a, cosine), times(b, sine)}),
                                 add(times(a, sine), times(b, cosine))});
    return joined({reshaped(turned, {0, 0, -1}), columns(x, rotated, heads.packed_width())});
  }

  struct AttentionInputs {
    Value queries, keys_values, relative_bias, key_mask, prefix_lengths;
    int64_t width, reach;  // of keys_values, and of the bias
  };

  // The scores are [batch, key heads, queries for each, length, keys].
  Value attention(const AttentionInputs& in, const AttentionOptions& options) {
    const Heads& heads = options.heads;
    const auto split = [&](const Value& x, int64_t begin, int64_t width, const Integers& order) {
      return permuted(
          reshaped(columns(x, begin, begin + width), {0, 0, heads.keys, -1, heads.size}), order);
    };
    const Value q = split(in.queries, 0, heads.query_width(), {0, 2, 3, 1, 4});
    const Value k =
        split(in.keys_values, in.width - 2 * heads.key_width(), heads.key_width(), {0, 2, 3, 4, 1});
    const Value v =
        split(in.keys_values, in.width - heads.key_width(), heads.key_width(), {0, 2, 3, 1, 4});
    Value scores = g_.node("MatMul", {times(q, options.scale), k});
    const auto distance = [&] {
      return g_.node("Sub", {reshaped(places(in.queries), {-1, 1}), places(in.keys_values)});
    };
    if (!in.relative_bias.empty()) {
      // The table was recorded out to where the buckets stop changing.
      const Value row =
          add(g_.node("Clip", {distance(), g_.integer(-in.reach), g_.integer(in.reach)}),
              g_.integer(in.reach));
      scores =
          add(scores,
              permuted(reshaped(g_.node("Gather", {in.relative_bias, row}), {0, 0, heads.keys, -1}),
                       {2, 3, 0, 1}));
    }
    const auto keep = [&](const Value& seen) {
      scores = g_.node("Where", {seen, scores, g_.number(-1e30F)});
    };
    if (options.mask.causal) {
      const Value earlier = g_.node("GreaterOrEqual", {distance(), g_.integer(0)});
      keep(in.prefix_lengths.empty()
               ? earlier
               : g_.node("Or", {earlier,
                                g_.node("Less", {places(in.keys_values),
                                                 reshaped(in.prefix_lengths, {-1, 1, 1, 1, 1})})}));
    }
    if (options.mask.window > 0)
      keep(g_.node("Less", {g_.node("Abs", {distance()}), g_.integer(options.mask.window)}));
    if (!in.key_mask.empty())
      keep(g_.node("Cast", {reshaped(in.key_mask, {0, 1, 1, 1, -1})}, {{"to", OnnxGraph::kBool}}));
    return reshaped(permuted(g_.node("MatMul", {g_.node("Softmax", {scores}), v}), {0, 3, 1, 2, 4}),
                    {0, 0, -1});
  }

 private:
  Value reshaped(const Value& x, const Integers& shape) {
    return g_.node("Reshape", {x, g_.integers(shape)});
  }
  Value permuted(const Value& x, const Integers& order) {
    return g_.node("Transpose", {x}, {{"perm", order}});
  }
  Value joined(const std::vector<Value>& parts) {
    return g_.node("Concat", parts, {{"axis", int64_t{-1}}});
  }
  Value columns(const Value& x, int64_t begin, int64_t end) {
    return g_.node("Slice", {x, g_.integers({begin}), g_.integers({end}), g_.integers({-1})});
  }

  Value function_of(Activation kind, const Value& x) {
    if (kind == Activation::kRelu) return g_.node("Relu", {x});
    if (kind == Activation::kReluSquared) return times(g_.node("Relu", {x}), x);
    if (kind == Activation::kSwiGlu) return times(x, g_.node("Sigmoid", {x}));
    const Value curve =
        kind == Activation::kGelu
            ? g_.node("Erf", {times(x, 1 / std::numbers::sqrt2_v<float>)})
            : g_.node("Tanh", {times(add(x, times(times(times(x, x), x), 0.044715F)),
                                     std::sqrt(2 / std::numbers::pi_v<float>))});
    return times(times(x, 0.5F), add(curve, g_.number(1)));
  }

  OnnxGraph& g_;
  std::map<double, Value> frequencies_;
};

// Follows a forward pass. Tensors are known by address, and kept so that no address comes twice.
class Tracer : public Recorder {
 public:
  Tracer(OnnxGraph& graph, const Parameters& parameters) : graph_(graph), lower_(graph) {
    for (const Parameter& parameter : parameters.all()) {
      const ParameterSpec& spec = parameter.spec();
      bind(parameter.var().value(),
           graph.weights(spec.name, parameter.var().value(), spec.shape.rank() == 1));
    }
  }

  Tensor bind(const Tensor& tensor, const Value& value) {
    known_[TensorInternals::address(tensor)] = {tensor, value};
    return tensor;
  }

  // Empty for an absent tensor. One that no op made is a constant.
  Value value_of(const Tensor& tensor) {
    if (!tensor) return "";
    const void* address = TensorInternals::address(tensor);
    if (!known_.contains(address)) {
      bind(tensor, tensor.dtype() == DType::kI32
                       ? graph_.integers({tensor.ints().begin(), tensor.ints().end()})
                       : graph_.weights(fmt::format("fixed_{}", known_.size()), tensor, true));
    }
    return known_[address].second;
  }

 private:
  void record(const Op& op, const std::vector<Var>& outputs) override {
    if (outputs.empty()) return;  // a mark
    std::vector<Value> in;
    for (const Var& input : op.inputs) in.push_back(value_of(input.value()));
    if (op.name == "add_norm") {
      const auto options = std::any_cast<NormOptions>(op.attributes);
      const Value sum = lower_.add(lower_.times(in[0], options.stream_scale), in[1]);
      bind(outputs[0].value(), sum);
      bind(outputs[1].value(), lower_.norm(sum, in[2], in[3], options));
    } else {
      bind(outputs[0].value(), lowered(op, in));
    }
  }

  Value lowered(const Op& op, const std::vector<Value>& in) {
    const auto columns = [&](size_t input) { return op.inputs[input].value().columns(); };
    if (op.name == "add") return lower_.add(in[0], in[1]);
    if (op.name == "multiply") return lower_.times(in[0], in[1]);
    if (op.name == "linear") return lower_.linear(in[0], in[1], in[2]);
    if (op.name == "norm")
      return lower_.norm(in[0], in[1], in[2], std::any_cast<NormOptions>(op.attributes));
    if (op.name == "rope") return lower_.rope(in[0], std::any_cast<RopeOptions>(op.attributes));
    if (op.name == "activation") {
      return lower_.activation(std::any_cast<Activation>(op.attributes), lower_.add(in[0], in[1]),
                               columns(0));
    }
    if (op.name == "embedding") {
      const auto attributes = std::any_cast<EmbeddingAttributes>(op.attributes);
      return lower_.times(graph_.node("Gather", {in[0], value_of(attributes.ids)}),
                          attributes.scale);
    }
    if (op.name == "query_key_norm") {
      return lower_.query_key_norm(in[0], {in[1], in[2]}, {columns(1), columns(2)},
                                   std::any_cast<QueryKeyNormAttributes>(op.attributes));
    }
    check(op.name == "attention", "the op {} has no ONNX form", op.name);
    const auto options = std::any_cast<AttentionOptions>(op.attributes);
    return lower_.attention(
        {in[0], in[1], in[2], value_of(options.mask.key_lengths),
         value_of(options.mask.prefix_lengths), columns(1), op.inputs[2].value().rows() / 2},
        options);
  }

  OnnxGraph& graph_;
  Lowering lower_;
  std::map<const void*, std::pair<Tensor, Value>> known_;
};

// Stand-ins for one stack's inputs, each bound to what it is in the graph.
Sequences declare_inputs(OnnxGraph& graph, Tracer& tracer, const ModelConfig& config,
                         const std::string& prefix, bool padded) {
  const int64_t length = std::min(
      config.context, config.positions == Positions::kRelative ? kFarthestBucketDistance + 1 : 1);
  const auto stand_in = [&](const Shape& shape, const Value& value) {
    return tracer.bind(Tensor::zeros(shape, DType::kI32), value);
  };
  const OnnxGraph::Axes axes = {"batch", prefix + "length"};
  const Value ids = graph.input(prefix + "input_ids", axes);
  Sequences sequences{.ids = stand_in({1, length}, ids)};
  if (padded) sequences.lengths = stand_in({1}, graph.input("attention_mask", axes));
  if (config.family == Family::kPrefix)
    sequences.prefix_lengths = stand_in({1}, graph.input("prefix_length", {"batch"}));
  if (config.token_types > 0) sequences.types = stand_in({1, length}, graph.integer(0));
  if (config.span_positions) {
    const Value both = graph.input("position_ids", {"batch", int64_t{2}, "length"});
    const auto table = [&](int64_t index) {
      return graph.node("Gather", {both, graph.integer(index)}, {{"axis", int64_t{1}}});
    };
    sequences.positions = stand_in({1, length}, table(0));
    sequences.span_positions = stand_in({1, length}, table(1));
  } else if (config.positions == Positions::kLearned ||
             config.positions == Positions::kSinusoidal) {
    sequences.positions = stand_in({1, length}, Lowering(graph).places(ids));
  }
  return sequences;
}

}  // namespace

void write_onnx(const std::filesystem::path& path, const Transformer& model, NumberFormat format) {
  const ModelConfig& config = model.config();
  const bool two_stacks = config.family == Family::kEncoderDecoder;
  const std::string prefix = two_stacks ? "decoder_" : "";
  OnnxGraph graph(format);
  Tracer tracer(graph, model.parameters());
  ModelInput input;
  if (two_stacks) input.source = declare_inputs(graph, tracer, config, "", true);
  input.tokens = declare_inputs(graph, tracer, config, prefix, config.family == Family::kEncoder);
  graph.output("logits", tracer.value_of(model(input).value()),
               {"batch", prefix + "length", *config.vocab_size});
  graph.save(path);
}

}  // namespace tapeformer
