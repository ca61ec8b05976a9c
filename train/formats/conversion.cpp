#include "train/formats/conversion.h"

#include <algorithm>
#include <cmath>

#include "nn/mup.h"
#include "nn/stack.h"
#include "train/config/config_keys.h"

namespace tapeformer {
namespace {

// With each field at the value that it takes effect with, and a list entry for each layer.
ModelConfig resolved(ModelConfig model) {
  const Heads heads = model.head_layout();
  model.kv_heads = heads.keys;
  model.head_size = heads.size;
  model.ffn_width = model.inner_width();
  model.qkv_bias |= model.bias;
  model.final_norm = model.has_final_norm();
  model.head_bias = model.has_head_bias();
  model.head_transform = model.has_head_transform();
  if (model.source_layers() > 0) model.encoder_layers = model.source_layers();
  if (model.encoder_context == model.context) model.encoder_context.reset();
  if (model.encoder_positions == model.positions) model.encoder_positions.reset();
  if (model.positions != Positions::kRope && model.encoder_positions != Positions::kRope)
    model.rope_fraction = 1;
  if (model.positions == Positions::kRelative && !model.encoder_positions)
    model.relative_bias = false;
  const ModelConfig given = model;
  model.window.clear();
  model.rope_base.clear();
  for (int64_t layer = 0; layer < std::max(model.layers, model.source_layers()); ++layer) {
    const int64_t window = given.window[layer % given.window.size()];
    model.window.push_back(window < std::max(model.context, model.source_context()) ? window : 0);
    model.rope_base.push_back(
        model.positions == Positions::kRope ? given.rope_base[layer % given.rope_base.size()] : 1);
  }
  return model;
}

// `model`, after all that `rewrite` can do to make it `native`.
ModelConfig rewritten(ModelConfig model, const ModelConfig& native) {
  model.init = native.init;
  model.zero_init_outputs = native.zero_init_outputs;
  model.induction_init = native.induction_init;
  model.dropout = native.dropout;
  // These mean nothing without a model.residual or model.experts that is an obstacle itself. A type
  // that has experts takes any number of active ones.
  model.residual_streams = native.residual_streams;
  model.residual_block_size = native.residual_block_size;
  model.active_experts = native.active_experts;
  model.attention_scale = native.attention_scale;
  model.embedding_scale = native.embedding_scale;
  model.base_width = model.base_layers = std::nullopt;
  model.layer_scale.reset();
  if (model.norm_placement == NormPlacement::kScaled) model.norm_placement = NormPlacement::kPre;
  model.bias |= native.bias;
  model.qkv_bias |= native.qkv_bias;
  if (!model.has_pooler() && !model.transforms_before_labels() &&
      !native.transforms_before_labels())
    model.pooler = native.pooler;
  if (!model.predicts_tokens()) {
    model.tie_embeddings = native.tie_embeddings;
    model.head_transform = native.head_transform;
    model.head_bias = native.head_bias;
  }
  model.head_bias = *model.head_bias || *native.head_bias;
  if (model.token_types == 0) model.token_types = native.token_types;
  // The stream is carried as alpha x, which fixed sinusoids do not allow.
  if (model.norm_placement == NormPlacement::kDeepNorm &&
      native.norm_placement == NormPlacement::kPost && model.positions == Positions::kLearned) {
    model.norm_placement = NormPlacement::kPost;
  }
  return model;
}

class Rescaler {
 public:
  explicit Rescaler(const Parameters& parameters) : parameters_(parameters) {}

  // The first `rows` of a parameter, if the model has it.
  void tensor(const std::string& name, double factor, int64_t rows = INT64_MAX) const {
    const Parameter parameter = parameters_.find(name);
    if (!parameter || factor == 1) return;
    const Shape& shape = parameter.spec().shape;
    const int64_t count = shape.with(0, std::min(rows, shape[0])).elements();
    for (float& value : parameter.var().value().mutable_floats().first(count))
      value = static_cast<float>(value * factor);
  }
  // Multiplies a layer's output.
  void layer(const std::string& name, double factor, int64_t rows = INT64_MAX) const {
    tensor(name + ".weight", factor, rows);
    tensor(name + ".bias", factor, rows);
  }
  // Multiplies each of a layer's outputs by a factor of its own.
  void outputs(const std::string& name, std::span<const float> factors) const {
    for (const char* part : {".weight", ".bias"}) {
      const Parameter parameter = parameters_.find(name + part);
      if (!parameter) continue;
      const std::span<float> values = parameter.var().value().mutable_floats();
      const size_t columns = values.size() / factors.size();
      for (size_t i = 0; i < values.size(); ++i) values[i] *= factors[i / columns];
    }
  }

 private:
  const Parameters& parameters_;
};

std::string block_name(const std::string& stack, int64_t layer) {
  return fmt::format("{}.blocks.{}.", stack, layer);
}

void move_attention_scale(const ModelConfig& from, const Transformer& to) {
  const Rescaler scale(to.parameters());
  const double factor = double{from.score_scale()} / to.config().score_scale();
  for (const char* stack : {"encoder", "decoder"}) {
    for (int64_t layer = 0; layer < std::max(from.layers, from.source_layers()); ++layer) {
      const std::string block = block_name(stack, layer);
      scale.layer(
          block + (from.qk_norm == QueryKeyNorm::kNone ? "attention.qkv" : "attention.query_norm"),
          factor, from.head_layout().query_width());
      scale.layer(block + "cross_attention.query", factor);
    }
  }
}

// N(alpha x + F(x)) is Post-Norm on the stream alpha x: what writes the stream is multiplied by
// alpha, and what reads it is divided. Returns the factor that this leaves to the token table.
double move_alpha(const ModelConfig& from, const Transformer& to) {
  if (from.norm_placement != NormPlacement::kDeepNorm) return 1;
  const Rescaler scale(to.parameters());
  const std::string& stack = to.last_stack().name();
  const double alpha = deepnorm_constants(from, Stack::kDecoder).first;
  for (int64_t layer = 0; layer < from.layers; ++layer) {
    const std::string block = block_name(stack, layer);
    scale.tensor(block + "attention.qkv.weight", 1 / alpha);
    scale.tensor(block + "ffn.up.weight", 1 / alpha);
    scale.layer(block + "attention.norm", alpha);
    if (layer + 1 < from.layers) scale.layer(block + "ffn.norm", alpha);
  }
  scale.layer(stack + (from.embedding_norm ? ".embedding_norm" : ".positions"), alpha);
  return from.embedding_norm ? 1 : alpha;
}

// LayerNorm Scaling's divisor goes into the norm before it.
void move_input_scales(const ModelConfig& from, const Transformer& to) {
  if (from.norm_placement != NormPlacement::kScaled) return;
  const Rescaler scale(to.parameters());
  for (const Stack* stack : to.stacks()) {
    for (int64_t layer = 0; layer < std::ssize(stack->layers()); ++layer) {
      for (const char* norm : {"attention.norm", "cross_attention.norm", "ffn.norm"})
        scale.layer(block_name(stack->name(), layer) + norm, 1 / std::sqrt(layer + 1));
    }
  }
}

constexpr const char* kLayerScale = ".layer_scale";

// The layers that end a sub-layer such as "ffn", by their names within it.
std::vector<std::string> last_layers(const ModelConfig& model, std::string_view sublayer) {
  if (model.norm_placement == NormPlacement::kSandwich ||
      model.norm_placement == NormPlacement::kOutput)
    return {".output_norm"};
  if (sublayer != "ffn") return {".out"};
  std::vector<std::string> names = {".down"};
  for (int64_t expert = 0; model.experts > 1 && expert < model.experts; ++expert)
    names.push_back(fmt::format(".experts.{}.down", expert));
  return names;
}

// muP's divisor for depth, and LayerScale's factors, go into whatever ends each sub-layer.
void move_update_scales(const Transformer& from, const Transformer& to) {
  const Rescaler scale(to.parameters());
  for (const Stack* stack : to.stacks()) {
    for (const Stack::Layer& layer : stack->layers()) {
      for (const char* part : {"attention", "cross_attention", "ffn"}) {
        const std::string sublayer = layer.module.name() + "." + part;
        const Parameter factors = from.parameters().find(sublayer + kLayerScale);
        for (const std::string& last : last_layers(from.config(), part)) {
          scale.layer(sublayer + last, 1 / double{depth_ratio(from.config())});
          if (factors) scale.outputs(sublayer + last, factors.var().value().floats());
        }
      }
    }
  }
}

// A norm gives the same for c x under c^2 eps as for x under eps. So all that a norm reads is
// multiplied by c. Returns that factor, which the token table needs too.
double move_norm_eps(const ModelConfig& from, const Transformer& to) {
  if (from.norm_eps == to.config().norm_eps) return 1;
  check(!from.normalises_stream() && from.positions != Positions::kSinusoidal && from.experts == 1,
        "this model's norm_eps cannot move into its weights");
  const Rescaler scale(to.parameters());
  const double factor = std::sqrt(to.config().norm_eps / from.norm_eps);
  const Heads heads = from.head_layout();
  for (const Stack* stack : to.stacks()) {
    scale.layer(stack->name() + ".positions", factor);
    for (const Stack::Layer& layer : stack->layers()) {
      const std::string block = layer.module.name() + ".";
      for (const char* last : {"attention.out", "attention.output_norm", "cross_attention.out",
                               "ffn.down", "ffn.output_norm"})
        scale.layer(block + last, factor);
      if (from.normalises_queries())
        scale.layer(block + "attention.qkv", factor, (from.heads + heads.keys) * heads.size);
    }
  }
  return factor;
}

// A tied head grows with the table, and has no matrix of its own to scale, so there the last norm
// makes up the difference.
void scale_table_and_logits(const Transformer& model, double table, double logits) {
  const ModelConfig& config = model.config();
  const std::string& stack = model.last_stack().name();
  std::string last_norm = config.has_final_norm()
                              ? stack + ".final_norm"
                              : block_name(stack, config.layers - 1) + "ffn.norm";
  if (config.has_head_transform()) last_norm = "head.norm";
  const Rescaler scale(model.parameters());
  scale.layer("embedding", table);
  if (config.tie_embeddings && config.predicts_tokens()) scale.layer(last_norm, logits / table);
  for (const char* own : {"head.weight", "head.output.weight"}) scale.tensor(own, logits);
}

bool is_classifier(const Architecture& architecture, const std::string& model_class) {
  return architecture.class_stem != nullptr &&
         matches_any({"*ForSequenceClassification", "*ForTokenClassification"}, model_class);
}

// The name of the class says which head a model has, and id2label names its outputs.
void read_head(const Architecture& architecture, ConfigFields& fields, ModelConfig& model) {
  const std::string name = model_class_in({{"architectures", fields.keys().use("architectures")}});
  if (!is_classifier(architecture, name)) return;
  const Json& names = fields.keys().use("id2label");
  auto count = static_cast<int64_t>(names.size());
  if (count == 0) fields.size("num_labels", count, 2);
  for (int64_t id = 0; id < count; ++id) {
    const Json& label = member(names, std::to_string(id));
    model.labels.push_back(label.is_string() ? label.get<std::string>()
                                             : fmt::format("LABEL_{}", id));
  }
  if (name.ends_with("ForSequenceClassification")) model.pooling = Pooling::kFirst;
}

void write_head(const Architecture& architecture, const ModelConfig& model, Json& json) {
  if (model.predicts_tokens() || architecture.class_stem == nullptr) return;
  const char* kind =
      model.pooling == Pooling::kNone ? "ForTokenClassification" : "ForSequenceClassification";
  json["architectures"] = {architecture.class_stem +
                           std::string(model.is_embedder() ? "Model" : kind)};
  for (size_t id = 0; id < model.labels.size(); ++id) {
    json["id2label"][std::to_string(id)] = model.labels[id];
    json["label2id"][model.labels[id]] = id;
  }
}

}  // namespace

bool has_foreign_head(const Architecture& architecture, const std::string& model_class) {
  if (model_class.empty() || is_classifier(architecture, model_class)) return false;
  if (matches_any({"*ForMaskedLM", "*ForPreTraining", "*ForCausalLM", "*ForConditionalGeneration"},
                  model_class))
    return false;
  // A bare model's name ends in "Model", as do GPT2LMHeadModel and MarianMTModel.
  return !model_class.ends_with("Model") || model_class.find("For") != std::string::npos ||
         model_class.ends_with("RewardModel");
}

ModelConfig read_model_config(const Architecture& architecture, const Json& json) {
  KnownKeys keys(json, "config.json", {"*"});
  return read_model_config(architecture, keys);
}

ModelConfig read_model_config(const Architecture& architecture, KnownKeys& keys) {
  ModelConfig model;
  ConfigFields fields(keys);
  fields.size("vocab_size", model.vocab_size);
  read_head(architecture, fields, model);
  architecture.describe(fields, model);
  // A decoder's classifier reads the only token that has seen all the others.
  if (model.pooling == Pooling::kFirst && model.family != Family::kEncoder)
    model.pooling = Pooling::kLast;
  return model;
}

ArchitectureMatch match(const Architecture& architecture, const ModelConfig& model) {
  ArchitectureMatch result{&architecture,
                           {{"model_type", architecture.model_type},
                            {"architectures", {architecture.model_class}},
                            {"vocab_size", *model.vocab_size}}};
  ModelConfig written = resolved(model);
  written.encoder_layers = written.encoder_layers.value_or(model.layers);
  written.ffn_width = std::max<int64_t>(1, model.inner_width());  // every architecture has an FFN
  ConfigFields fields(result.json);
  architecture.describe(fields, written);
  write_head(architecture, model, result.json);
  result.native = resolved(read_model_config(architecture, result.json));
  if (model.is_embedder() &&
      architecture.class_stem != nullptr) {  // sentence-transformers' files hold these
    result.native.pooling = model.pooling;
    result.native.normalize = model.normalize;
  }
  ModelConfig ours = rewritten(resolved(model), result.native);
  if (ours.block != result.native.block) {  // its own keys go with it
    result.obstacles.push_back(
        fmt::format("model.block is {}, where it needs {}", ours.block, result.native.block));
    ours.block = result.native.block;
    ours.keys = result.native.keys;
  }
  for (const Difference& difference : differences({.model = ours}, {.model = result.native})) {
    // Keys that only follow from another difference would bury it.
    if (difference.key == "model.rope_base" && model.positions != result.native.positions) continue;
    if (difference.key == "model.qkv_bias" && model.bias && !result.native.bias) continue;
    result.obstacles.push_back(fmt::format("{} is {}, where it needs {}", difference.key,
                                           difference.before, difference.after));
  }
  return result;
}

std::unique_ptr<Transformer> rewrite(const Transformer& model, const ModelConfig& native) {
  auto result = std::make_unique<Transformer>(native);
  result->parameters().allocate();
  for (const Parameter& parameter : model.parameters().all()) {
    if (parameter.spec().name.ends_with(kLayerScale)) continue;
    const Parameter copy = result->parameters().find(parameter.spec().name);
    check(copy && copy.spec().shape == parameter.spec().shape,
          "the architecture has no place for {}", parameter.spec().name);
    std::ranges::copy(parameter.var().value().floats(),
                      copy.var().value().mutable_floats().begin());
  }
  const ModelConfig& from = model.config();
  move_attention_scale(from, *result);
  move_input_scales(from, *result);
  move_update_scales(model, *result);
  const double table = move_alpha(from, *result) * move_norm_eps(from, *result) *
                       static_cast<float>(from.embedding_scale) /
                       static_cast<float>(native.embedding_scale);
  scale_table_and_logits(*result, table, 1 / double{width_ratio(from)});
  return result;
}

std::vector<TensorLink> link_tensors(const Architecture& architecture, const Transformer& model,
                                     const Json& json) {
  const ModelConfig& config = model.config();
  // A bare model, with no head, leaves out the first part of each name.
  const bool is_bare = architecture.class_stem != nullptr && config.is_embedder() &&
                       member(json, "architectures") ==
                           Json::array({architecture.class_stem + std::string("Model")});
  std::vector<TensorLink> links;
  int64_t linked = 0;
  for (const Parameter& parameter : model.parameters().all()) {
    if (is_adapter(parameter.spec().name)) linked += parameter.spec().shape.elements();
  }
  for (const TensorName& name : architecture.tensors(config, json)) {
    const bool in_block = name.ours.find(".{}.") != std::string::npos;
    for (int64_t layer = 0;
         layer < (in_block ? std::max(config.layers, config.source_layers()) : 1); ++layer) {
      const auto numbered = [&](const std::string& pattern) {
        return fmt::format(fmt::runtime(pattern), layer);
      };
      const Parameter parameter = model.parameters().find(numbered(name.ours));
      if (!parameter) continue;
      const ParameterSpec& spec = parameter.spec();
      int64_t first_row = 0;
      for (int part = 0; part < name.part; ++part) first_row += spec.parts[part].rows;
      links.push_back(
          {numbered(name.hugging_face).substr(is_bare ? name.hugging_face.find('.') + 1 : 0),
           numbered(name.gguf), name.form, parameter, spec.shape.with(0, first_row).elements(),
           name.part == TensorName::kWhole ? spec.shape
                                           : spec.shape.with(0, spec.parts[name.part].rows)});
      linked += links.back().shape.elements();
      if (!name.is_stored) links.pop_back();
    }
  }
  check(linked == model.parameters().count(), "the tensors of {} do not cover this model",
        architecture.model_type);
  return links;
}

}  // namespace tapeformer
