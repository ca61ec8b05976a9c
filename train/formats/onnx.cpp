#include "train/formats/onnx.h"

#include <cmath>
#include <map>
#include <numbers>

#include "autograd/ops/support.h"
#include "nn/pooling.h"
#include "nn/positions.h"
#include "train/formats/hugging_face_files.h"
#include "train/formats/onnx_lowering.h"

namespace tapeformer {
namespace {

using Value = OnnxGraph::Value;

// Follows a forward pass. Tensors are known by address and rank, and kept so that no address comes
// twice.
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
    known_[key_of(tensor)] = {tensor, value};
    return tensor;
  }

  // Empty for an absent tensor. One that no op made is a constant.
  Value value_of(const Tensor& tensor) {
    if (!tensor) return "";
    if (!known_.contains(key_of(tensor))) {
      bind(tensor, tensor.dtype() == DType::kI32
                       ? graph_.integers({tensor.ints().begin(), tensor.ints().end()})
                       : graph_.weights(fmt::format("fixed_{}", known_.size()), tensor, true));
    }
    return known_[key_of(tensor)].second;
  }

 private:
  using Key = std::pair<const void*, int>;
  static Key key_of(const Tensor& tensor) {
    return {TensorInternals::address(tensor), tensor.shape().rank()};
  }

  void record(const Op& op, const std::vector<Var>& outputs) override {
    if (outputs.empty()) return;
    std::vector<Value> in;
    in.reserve(op.inputs.size());
    for (const Var& input : op.inputs) in.push_back(value_of(input.value()));
    if (op.name == "add_norm") {
      const auto options = std::any_cast<NormOptions>(op.attributes);
      const Value sum = lower_.add(lower_.times(in[0], options.stream_scale), in[1]);
      bind(outputs[0].value(), sum);
      bind(outputs[1].value(), lower_.norm(sum, in[2], in[3], options));
    } else {
      bind(outputs[0].value(), lowered(op, in, outputs[0].shape()));
    }
  }

  // The batch and the length are dynamic, so an op that moves or sums elements may act only on the
  // last axis of [batch, length, columns], or take the first position. Those of the standard block
  // all do.
  static bool acts_on_columns(const Op& op, const Shape& result) {
    const Shape& x = op.inputs[0].shape();
    if (op.name == "concat") return std::any_cast<int>(op.attributes) == x.rank() - 1;
    if (op.name == "slice") {
      const auto range = std::any_cast<SliceAttributes>(op.attributes);
      return range.axis == x.rank() - 1 || (range.axis == 1 && range.end == 1);
    }
    if (op.name == "sum")
      return std::any_cast<std::pair<int, int>>(op.attributes) == std::pair(2, 3);
    return op.name != "reshape" ||
           (x.rank() >= 2 && result.rank() == 3 && result[0] == x[0] && result[1] == x[1]);
  }

  Value lowered(const Op& op, const std::vector<Value>& in, const Shape& result) {
    if (!acts_on_columns(op, result))
      refuse("this model's use of the op {} has no ONNX form", op.name);
    const auto columns = [&](size_t input) { return op.inputs[input].value().columns(); };
    const auto number = [&] { return std::any_cast<int64_t>(op.attributes); };
    static const std::map<std::string_view, std::string> same_in_onnx = {
        {"add", "Add"},    {"subtract", "Sub"},    {"exp", "Exp"},
        {"log", "Log"},    {"tanh", "Tanh"},       {"multiply", "Mul"},
        {"divide", "Div"}, {"sigmoid", "Sigmoid"}, {"softmax", "Softmax"}};
    if (same_in_onnx.contains(op.name)) return graph_.node(same_in_onnx.at(op.name), in);
    if (op.name == "concat") return lower_.joined(in);
    if (op.name == "reshape") return lower_.reshaped(in[0], {0, 0, result[2]});
    if (op.name == "sum")
      return graph_.node("ReduceSum", {in[0], graph_.integers({2})}, {{"keepdims", int64_t{0}}});
    if (op.name == "slice") {
      const auto range = std::any_cast<SliceAttributes>(op.attributes);
      return lower_.slice(in[0], range.axis == 1 ? 1 : -1, range.begin, range.end);
    }
    if (op.name == "normed_linear") {
      const NormOptions options{NormKind::kRmsNorm, std::any_cast<float>(op.attributes)};
      return lower_.linear(lower_.norm(in[0], graph_.number(1), "", options), in[1], "");
    }
    if (op.name == "mix")
      return lower_.mix({in.begin(), in.end() - 1}, in.back(), number(), result[-1] / number());
    if (op.name == "sinkhorn") {
      const auto call = std::any_cast<kernel::Sinkhorn>(op.attributes);
      return lower_.sinkhorn(in[0], call.size, call.rounds);
    }
    if (op.name == "pool") {
      const auto attributes = std::any_cast<PoolAttributes>(op.attributes);
      return lower_.pool(in[0], value_of(attributes.lengths), attributes.kind);
    }
    if (op.name == "top_k_mask") return lower_.top_k(in[0], number());
    if (op.name == "take_rows")
      return graph_.node("GatherND", {in[0], lower_.chosen_rows(in[1], number())});
    if (op.name == "put_rows")
      return lower_.put_rows({in.begin(), in.end() - 1}, in.back(), result[-1]);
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
    if (op.name != "attention")
      refuse("this model uses the op {}, which has no ONNX form", op.name);
    const auto options = std::any_cast<AttentionOptions>(op.attributes);
    return lower_.attention(
        {in[0], in[1], in[2], value_of(options.mask.key_lengths),
         value_of(options.mask.prefix_lengths), columns(1), op.inputs[2].value().rows() / 2},
        options);
  }

  OnnxGraph& graph_;
  Lowering lower_;
  std::map<Key, std::pair<Tensor, Value>> known_;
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
  if (config.token_types > 0) {
    const bool reads_pairs = config.token_types > 1 && config.has_pooler();
    sequences.types =
        stand_in({1, length}, reads_pairs ? graph.input("token_type_ids", axes) : graph.integer(0));
  }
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

// Its first fields are the IR version and the producer's name.
bool is_our_onnx(const std::filesystem::path& path) {
  return starts_with(path, "\x08\x08\x12\x0atapeformer");
}

void write_onnx(const std::filesystem::path& path, const Transformer& model,
                const StoredModel& source, NumberFormat format) {
  const ModelConfig& config = model.config();
  const bool two_stacks = config.family == Family::kEncoderDecoder;
  const std::string prefix = two_stacks ? "decoder_" : "";
  OnnxGraph graph(format);
  Tracer tracer(graph, model.parameters());
  ModelInput input;
  if (two_stacks) input.source = declare_inputs(graph, tracer, config, "", true);
  input.tokens =
      declare_inputs(graph, tracer, config, prefix,
                     config.family == Family::kEncoder || config.pooling != Pooling::kNone);
  const Tensor result = model(input).value();
  OnnxGraph::Axes axes = {"batch", prefix + "length", result.columns()};
  if (config.pooling != Pooling::kNone) axes.erase(axes.begin() + 1);
  graph.output(config.is_embedder() ? "embedding" : "logits", tracer.value_of(result), axes);
  if (!config.labels.empty()) graph.add_metadata("labels", Json(config.labels).dump());
  graph.add_metadata("context", std::to_string(config.context));
  if (!source.config.data.roles.empty())
    graph.add_metadata("roles", Json(source.config.data.roles).dump());
  graph.add_metadata("generation_config", generation_settings(source).dump());
  if (const std::string chat = chat_template_of(source); !chat.empty())
    graph.add_metadata("chat_template", chat);
  graph.save(path);
}

}  // namespace tapeformer
