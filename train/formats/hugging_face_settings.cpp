#include "train/formats/hugging_face_settings.h"

#include <fmt/ranges.h>

#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/formats/generation_config.h"
#include "train/formats/hugging_face_files.h"
#include "train/formats/modeling/own_type.h"
#include "train/formats/tokenizer_config.h"

namespace tapeformer {
namespace {

// Passing it through YAML holds each value to its key's range.
Config config_of(const ModelConfig& model, KnownKeys& keys) try {
  Settings settings = parse_settings(to_yaml({.model = model}), "its settings", {});
  for (const auto& entry : keys.use(kObjectiveKey).items())
    settings.push_back({"objective." + entry.key(), {{entry.value().get<std::string>()}}});
  for (Setting& setting : settings) setting.origin = "as a config here";
  Config config;
  apply_settings(settings, config);
  config.origins.clear();
  if (const Json& roles = keys.use("tapeformer_roles"); !roles.is_null())
    config.data.roles = roles.get<Roles>();
  config.data.format_1_tokens =
      !keys.use(kObjectiveKey).is_null() && keys.use(kFormatKey).is_null();
  return config;
} catch (const std::exception& error) {
  refuse("{}: {}", keys.file(), error.what());
}

// What transformers reads for every type of model.
void account_for_common_keys(KnownKeys& keys, const ModelConfig& model) {
  keys.use("model_type");
  keys.only("quantization_config", {}, "Use the weights from before they were quantized");
  keys.only("transformers_weights", {"model.safetensors", "model.safetensors.index.json"});
  keys.only("pruned_heads", {Json::object()});
  keys.only("tie_encoder_decoder", {false});
  // It would apply to both stacks of an encoder-decoder.
  std::vector<Json> causal;
  if (model.family != Family::kEncoderDecoder)
    causal.emplace_back(model.family == Family::kDecoder);
  keys.only("is_causal", causal);
  if (model.family == Family::kEncoderDecoder) keys.only("is_encoder_decoder", {true});
}

// How a classifier's logits become scores.
void read_problem_type(KnownKeys& keys, Config& config) {
  keys.harmless({"sentence_transformers", "sbert_ce_default_activation_function"});
  if (config.model.labels.empty()) return;
  keys.only("problem_type",
            {"single_label_classification", "multi_label_classification", "regression"});
  const Json& type = keys.use("problem_type");
  if (type == "multi_label_classification")
    config.objective.loss =
        config.model.labels.size() > 1 ? LabelLoss::kMultiLabel : LabelLoss::kBinary;
  if (type == "regression" && config.model.labels.size() > 1)
    config.objective.loss = LabelLoss::kSquaredError;
  // A CrossEncoder's last step, under its old name and its new. Our score is what comes before it.
  const std::vector<Json> steps = {"torch.nn.modules.linear.Identity", "torch.nn.Identity",
                                   "torch.nn.modules.activation.Sigmoid", "torch.nn.Sigmoid"};
  keys.only("sbert_ce_default_activation_function", steps);
  KnownKeys inner = keys.within("sentence_transformers", keys.use("sentence_transformers"));
  inner.only("activation_fn", steps);
  inner.harmless({"version"});
  inner.refuse_others();
}

// Without a file that we can read, the model works from ids, and no setting applies.
bool has_readable_tokenizer(const ModelMetadata& metadata) {
  if (metadata.files.contains("tokenizer.json")) return true;
  const std::string kind = tokenizer_class_of(metadata);
  return metadata.files.contains("vocab.txt") && (kind.empty() || kind == "Bert");
}

void drop_keys_outside(const Json& kept, const std::string& name, ModelMetadata& metadata) {
  Json json = metadata.json(name);
  const size_t before = json.size();
  for (auto entry = json.begin(); entry != json.end();)
    entry = kept.contains(entry.key()) ? std::next(entry) : json.erase(entry);
  if (json.size() < before) metadata.files[name] = json.dump(2) + "\n";
}

}  // namespace

const Architecture& architecture_of(const Json& json, const std::string& file) {
  if (member(json, "model_type") == own_architecture().model_type) return own_architecture();
  std::vector<std::string> known;
  for (const Architecture& architecture : architectures()) {
    if (member(json, "model_type") == architecture.model_type) return architecture;
    known.emplace_back(architecture.model_type);
  }
  refuse("{}: model_type: {} is not supported. These are: {}", file,
         member(json, "model_type").dump(), fmt::join(known, ", "));
}

Config read_folder_settings(const std::filesystem::path& folder, Json& json,
                            ModelMetadata& metadata, const NamePatterns& vouched) {
  KnownKeys keys(json, folder / "config.json", vouched);
  Config config = config_of(read_model_config(architecture_of(json, keys.file()), keys), keys);
  config.init_ignore = vouched;
  const ModelConfig& model = config.model;
  const bool generates = model.family != Family::kEncoder && model.predicts_tokens();
  account_for_common_keys(keys, model);
  read_problem_type(keys, config);
  account_for_generation(keys, generates && !metadata.files.contains("generation_config.json"));
  account_for_harmless_keys(keys);
  json = keys.refuse_others();
  drop_keys_outside(json, "config.json", metadata);

  const auto account_for = [&](const std::string& name,
                               const std::function<void(KnownKeys&)>& read) {
    KnownKeys others(metadata.json(name), folder / name, vouched);
    read(others);
    drop_keys_outside(others.refuse_others(), name, metadata);
  };
  if (generates)
    account_for("generation_config.json",
                [](KnownKeys& file) { account_for_generation(file, true); });
  if (has_readable_tokenizer(metadata)) {
    account_for("tokenizer_config.json", account_for_tokenizer);
    account_for("special_tokens_map.json", account_for_tokenizer);
  }
  if (model.input() != InputKind::kAudio) return config;
  account_for("preprocessor_config.json",
              [&](KnownKeys& file) { account_for_features(file, model); });
  account_for("processor_config.json", [&](KnownKeys& file) {
    KnownKeys features = file.within("feature_extractor", file.use("feature_extractor"));
    account_for_features(features, model);
    features.refuse_others();
    file.harmless({"processor_class"});
  });
  return config;
}

}  // namespace tapeformer
