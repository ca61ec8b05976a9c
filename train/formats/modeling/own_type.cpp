#include "train/formats/modeling/own_type.h"

#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/formats/hugging_face_files.h"
#include "train/formats/modeling/modeling_file.h"
#include "train/formats/modeling/python_code.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

constexpr const char* kModelKey = "tapeformer_model";
constexpr const char* kChecksumKey = "tapeformer_modeling_crc32";
constexpr const char* kNetworkPrefix = "model.";

// The keys under `model`, but for the two that transformers has its own for.
Json model_keys(const ModelConfig& model) {
  Config config{.model = model};
  Json keys = Json::object();
  for (const Key& key : keys_of(config)) {
    if (!key.name.starts_with("model.") || key.name == "model.labels" ||
        key.name == "model.vocab_size")
      continue;
    const std::string text = key.write();
    const Json value = Json::parse(text, nullptr, false);
    keys[key.name.substr(key.name.find('.') + 1)] =
        value.is_discarded()
            ? Json(parse_settings("text: " + text, key.name, {}).at(0).value.items.at(0))
            : value;
  }
  return keys;
}

ModelConfig model_from(const Json& keys, const ModelConfig& partial, const std::string& file) {
  if (!keys.is_object()) refuse("{}: {} must be an object of our model's keys", file, kModelKey);
  const Config given{.model = partial};
  std::string yaml =
      fmt::format("model:\n  labels: {}\n  vocab_size: {}\n", value_of(given, "model.labels"),
                  value_of(given, "model.vocab_size"));
  for (const auto& [key, value] : keys.items()) {
    if (!is_own_key_name(key))
      refuse("{}: {}: {} is not a setting of a model", file, kModelKey, Json(key).dump());
    yaml += fmt::format("  {}: {}\n", key, value.dump());
  }
  return stored_config(yaml, file + ": " + kModelKey).model;
}

void describe_own_type(ConfigFields& f, ModelConfig& m) {
  if (f.reading()) {
    m = model_from(f.keys().use(kModelKey), m, f.keys().file());
    return f.keys().harmless({"hidden_size", "num_hidden_layers", "num_attention_heads"});
  }
  // All but the first are for the programs that read a config.json.
  f.write_only({{kModelKey, model_keys(m)},
                {"hidden_size", m.width},
                {"num_hidden_layers", m.layers},
                {"num_attention_heads", m.heads},
                {"max_position_embeddings", m.context},
                {"is_encoder_decoder", m.family == Family::kEncoderDecoder},
                {"tie_word_embeddings", false},
                {"use_cache", true}});
}

TensorNames own_tensors(const ModelConfig& config, const Json& /*json*/) {
  const Transformer model(config);
  TensorNames names;
  for (const Parameter& parameter : model.parameters().all()) {
    std::string pattern;  // in which braces would stand for a layer's index
    for (const char c : parameter.spec().name) pattern.append(c == '{' || c == '}' ? 2 : 1, c);
    names.push_back({pattern, kNetworkPrefix + attribute_path(parameter.spec().name)});
  }
  return names;
}

Json own_config(const ModelConfig& model, const ModelingFile& file) {
  const std::string module = std::filesystem::path(kModelingFile).stem().string() + ".";
  Json json = {{"model_type", own_architecture().model_type},
               {"architectures", {file.model_class}},
               {"auto_map", {{"AutoConfig", module + "TapeformerConfig"}}},
               {"vocab_size", *model.vocab_size},
               {kChecksumKey, checksum(file.code)}};
  json["auto_map"][file.auto_class] = module + file.model_class;
  for (size_t id = 0; id < model.labels.size(); ++id) {
    json["id2label"][std::to_string(id)] = model.labels[id];
    json["label2id"][model.labels[id]] = id;
  }
  ConfigFields fields(json);
  ModelConfig described = model;
  describe_own_type(fields, described);
  return json;
}

// Whatever type it came as, its config.json and its tokenizer's settings are written afresh.
StoredModel without_type(StoredModel source) {
  source.stored_vocabulary.reset();
  if (!source.metadata.files.contains("config.json")) return source;
  Json json = source.metadata.json("config.json");
  json.erase("model_type");
  source.metadata.files["config.json"] = json.dump();
  return source;
}

// `json` is the folder's config.json.
bool has_edited_modeling_file(const std::filesystem::path& folder, const Json& json) {
  const std::filesystem::path file = folder / kModelingFile;
  return std::filesystem::exists(file) &&
         member(json, kChecksumKey) != checksum(read_file(file, kLargestConfigFile));
}

}  // namespace

const Architecture& own_architecture() {
  static const Architecture own{.model_type = "tapeformer",
                                .model_class = "TapeformerForCausalLM",
                                .describe = describe_own_type,
                                .tensors = own_tensors,
                                .class_stem = "Tapeformer"};
  return own;
}

void write_own_type(const std::filesystem::path& folder, const Transformer& model,
                    const StoredModel& source, std::optional<NumberFormat> format) {
  const ModelConfig& config = model.config();
  ModelingFile file = make_modeling_file(model);
  if (!file.why_no_cache.empty())
    note("in transformers, this model reads its whole text again for each token: " +
         file.why_no_cache);
  const ArchitectureMatch match{&own_architecture(), own_config(config, file), config};
  std::map<std::string, std::string> files =
      files_beside_weights(match, without_type(source), format);
  files[kModelingFile] = file.code;
  if (file.auto_class == "AutoModelForCausalLM" && files.contains("tokenizer_config.json")) {
    Json settings = Json::parse(files["tokenizer_config.json"]);
    settings["padding_side"] = "left";  // as generate() needs
    files["tokenizer_config.json"] = settings.dump(2) + "\n";
  }

  std::vector<LazyTensor> tensors;
  for (const TensorLink& link : link_tensors(own_architecture(), model, match.json))
    tensors.push_back({link.hugging_face, link.shape, [link] { return link.values(); }});
  for (RawTensor& constant : file.constants) constant.name.insert(0, kNetworkPrefix);
  write_safetensors(folder / "model.safetensors", tensors, format.value_or(NumberFormat::kF32),
                    file.constants);
  write_files(folder, files);
}

void check_modeling_file(const std::filesystem::path& folder, const Json& json,
                         const NamePatterns& vouched) {
  if (matches_any(vouched, kModelingFile) || !has_edited_modeling_file(folder, json)) return;
  refuse(
      "{} has changed since it was exported. We do not run it, but build the model that "
      "config.json "
      "describes. If that is still right, add the setting init_ignore={}",
      (folder / kModelingFile).string(), kModelingFile);
}

void check_modeling_file_is_replaceable(const std::filesystem::path& folder) {
  const std::string config = start_of_file(folder / "config.json", 1 << 20);
  if (!has_edited_modeling_file(folder, Json::parse(config, nullptr, false))) return;
  refuse("{} has been edited, so it is left as it is. Move or delete it, or choose another --out",
         (folder / kModelingFile).string());
}

bool is_modeling_constant(const std::string& name) {
  constexpr std::string_view kStem = ".constant_";
  const size_t at = name.rfind(kStem);
  return at != std::string::npos && is_index(name.substr(at + kStem.size()));
}

}  // namespace tapeformer
