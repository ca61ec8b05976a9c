#include "train/formats/sentence_transformers.h"

#include <algorithm>

#include "train/formats/exported_tokenizer.h"
#include "train/formats/hugging_face_files.h"
#include "train/formats/known_keys.h"
#include "train/formats/tokenizer_config.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEmbedderSettings = "config_sentence_transformers.json";
constexpr const char* kPoolingSettings = "1_Pooling/config.json";
constexpr const char* kFirstStageSettings = "sentence_bert_config.json";

struct PoolingName {
  Pooling kind;
  const char *name, *flag;  // in the newer files, and in the older
};
constexpr std::array<PoolingName, 3> kPoolingNames = {
    {{Pooling::kFirst, "cls", "pooling_mode_cls_token"},
     {Pooling::kMean, "mean", "pooling_mode_mean_tokens"},
     {Pooling::kLast, "lasttoken", "pooling_mode_lasttoken"}}};

// Null if there is no such file.
Json json_in(const fs::path& file) {
  return fs::exists(file) ? parse_json(read_file(file, 1 << 20), file) : Json();
}

// The last part of each stage's class, such as "Pooling", with its folder.
std::vector<std::pair<std::string, fs::path>> read_stages(const fs::path& list,
                                                          const NamePatterns& vouched) {
  std::vector<std::pair<std::string, fs::path>> stages;
  for (const Json& stage : json_in(list)) {
    KnownKeys keys(stage, list, vouched);
    if (!keys.use("type").is_string() || !keys.use("path").is_string())
      refuse("{}: each stage needs a type and a path", list.string());
    keys.harmless({"idx", "name", "kwargs"});
    keys.refuse_others();
    const std::string type = stage["type"];
    const std::string kind = type.substr(type.rfind('.') + 1);
    const char* expected = stages.empty()       ? "Transformer"
                           : stages.size() == 1 ? "Pooling"
                                                : "Normalize";
    if (!type.starts_with("sentence_transformers.") || kind != expected) {
      refuse(
          "{}: the stage {} is not supported, only Transformer, Pooling and Normalize, in that "
          "order",
          list.string(), type);
    }
    if (stages.empty() && stage["path"] != Json("") && stage["path"] != ".")
      refuse(
          "{}: a Transformer with the path {} is not supported. Save this model again with "
          "sentence-transformers",
          list.string(), stage["path"].dump());
    stages.emplace_back(kind, list.parent_path() / stage["path"].get<std::string>());
  }
  return stages;
}

Pooling read_pooling(const fs::path& file, bool has_prompt, const NamePatterns& vouched) {
  const Json json = parse_json(read_file(file, 1 << 20), file);
  KnownKeys keys(json, file, vouched);
  keys.harmless({"word_embedding_dimension", "embedding_dimension", "include_prompt"});
  if (has_prompt) keys.only("include_prompt", {true});
  Json modes = Json::array();
  for (const Json& mode : keys.use("pooling_mode")) modes.push_back(mode);
  const bool is_named = !modes.empty();
  for (const auto& entry : json.items()) {
    if (entry.key().starts_with("pooling_mode_") && keys.use(entry.key()) == true && !is_named)
      modes.push_back(entry.key());
  }
  keys.refuse_others();
  if (modes.empty()) return Pooling::kMean;
  for (const PoolingName& known : kPoolingNames) {
    if (modes.size() == 1 && (modes[0] == known.name || modes[0] == known.flag)) return known.kind;
  }
  refuse("{}: the pooling {} is not supported, only one of cls, mean and lasttoken", file.string(),
         modes.dump());
}

void check_normalize(const fs::path& file, const NamePatterns& vouched) {
  KnownKeys keys(json_in(file), file, vouched);
  keys.only("module_input_name", {"sentence_embedding"});
  keys.only("module_output_name", {"sentence_embedding"});
  keys.refuse_others();
}

// Returns whether a prompt goes before each text. The tokenizer carries that prompt.
bool read_model_settings(const fs::path& folder, StoredModel& source) {
  const ModelConfig& model = source.config.model;
  KnownKeys keys(source.metadata.json(kEmbedderSettings), folder / kEmbedderSettings,
                 source.config.init_ignore);
  keys.only("model_type", {model.labels.empty() ? "SentenceTransformer" : "CrossEncoder"});
  // A CrossEncoder's last step. Our score is what comes before it.
  keys.only("activation_fn", {"torch.nn.modules.linear.Identity", "torch.nn.Identity",
                              "torch.nn.modules.activation.Sigmoid", "torch.nn.Sigmoid"});
  keys.harmless({"similarity_fn_name", "__version__", "requirements", "keep_in_fp32_modules"});
  if (const Json& width = keys.use("truncate_dim"); !width.is_null() && width < model.width)
    keys.unsupported("truncate_dim", "Remove it, and keep that many columns of each vector");
  const Json &prompts = keys.use("prompts"), &name = keys.use("default_prompt_name");
  const Json prompt = name.is_string() ? member(prompts, name.get<std::string>()) : Json();
  const bool has_prompt = !prompt.is_null() && prompt != Json("");
  if (has_prompt && (!prompt.is_string() || !model.labels.empty()))
    keys.unsupported("default_prompt_name");
  // What the user vouched for has no effect here, so it must have none in an export.
  if (const Json kept = keys.refuse_others(); kept != source.metadata.json(kEmbedderSettings))
    source.metadata.files[kEmbedderSettings] = kept.dump(2) + "\n";
  return has_prompt;
}

// The first stage's settings were once named for the model's type.
fs::path first_stage_file(const fs::path& folder) {
  for (const char* type :
       {"bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"}) {
    fs::path file = folder / fmt::format("sentence_{}_config.json", type);
    if (!json_in(file).empty()) return file;
  }
  return folder / kFirstStageSettings;
}

// sentence-transformers lowers the case before any tokenizer. We can only have BERT's do so.
void lower_the_case(KnownKeys& keys, const fs::path& folder, Json& tokenizer_config) {
  const fs::path file = folder / "tokenizer.json";
  const Json normalizer = fs::exists(file) ? member(parse_json(read_file(file), file), "normalizer")
                                           : Json{{"type", "BertNormalizer"}, {"lowercase", true}};
  if (member(normalizer, "type") != "BertNormalizer") {
    if (normalizer.dump().find(R"("Lowercase")") == std::string::npos)
      keys.unsupported("do_lower_case", "Add a Lowercase normalizer to tokenizer.json");
    return;
  }
  if (tokenizer_config.value("do_lower_case", member(normalizer, "lowercase")) == true) return;
  tokenizer_config["do_lower_case"] = true;
  set_unless_given(tokenizer_config, "strip_accents", false);  // or it would follow the case
}

// The settings that sentence-transformers hands to transformers. Returns those of the tokenizer.
Json read_passed_settings(KnownKeys& keys, const std::string& file, const NamePatterns& vouched) {
  const auto inner = [&](const Json& object, const std::string& key) {
    return KnownKeys(object, file + ": " + key, vouched);
  };
  for (const char* key : {"model_args", "model_kwargs", "config_args", "config_kwargs"}) {
    KnownKeys loading = inner(keys.use(key), key);
    loading.harmless({"*dtype", "*attn_implementation", "trust_remote_code", "device_map",
                      "add_pooling_layer", "use_cache", "use_safetensors", "low_cpu_mem_usage",
                      "*dropout*"});
    loading.refuse_others();
  }
  Json settings = Json::object();
  if (const Json& length = keys.use("max_seq_length"); !length.is_null())
    settings["model_max_length"] = length;
  for (const char* key : {"tokenizer_args", "processor_kwargs"}) {
    KnownKeys loading = inner(keys.use(key), key);
    for (const char* own : {"model_max_length", "do_lower_case", "truncation_side"}) {
      if (!loading.use(own).is_null()) settings[own] = loading.use(own);
    }
    loading.harmless({"trust_remote_code", "use_fast", "padding_side"});
    loading.refuse_others();
  }
  KnownKeys processing = inner(keys.use("processing_kwargs"), "processing_kwargs");
  for (const std::string key : {"text", "common"}) {
    KnownKeys call = inner(processing.use(key), "processing_kwargs." + key);
    if (!call.use("max_length").is_null()) settings["model_max_length"] = call.use("max_length");
    call.only("add_special_tokens", {true});
    call.only("truncation", {true, "longest_first"});
    call.harmless({"padding", "pad_to_multiple_of", "return_tensors"});
    call.refuse_others();
  }
  processing.harmless({"audio", "image", "video", "chat_template"});
  processing.refuse_others();
  return settings;
}

void read_first_stage(const fs::path& folder, StoredModel& source) {
  const ModelConfig& model = source.config.model;
  const bool is_reranker = !model.labels.empty();
  const fs::path file = first_stage_file(folder);
  KnownKeys keys(json_in(file), file, source.config.init_ignore);
  keys.only("transformer_task", {is_reranker ? "sequence-classification" : "feature-extraction"});
  keys.only("module_output_name", {is_reranker ? "scores" : "token_embeddings"});
  // With a "message" there, each text would go through the chat template.
  const Json plain_text = {{"method", "forward"},
                           {"method_output_name", is_reranker ? "logits" : "last_hidden_state"}};
  keys.only("modality_config", {Json::object({{"text", plain_text}})});
  keys.only("backend", {"torch"});
  keys.harmless({"unpad_inputs", "cache_dir"});

  const Json before = source.metadata.json("tokenizer_config.json");
  Json tokenizer_config = before;
  tokenizer_config.update(read_passed_settings(keys, file, source.config.init_ignore));
  if (keys.use("do_lower_case") == true) lower_the_case(keys, folder, tokenizer_config);
  keys.refuse_others();
  if (tokenizer_config != before)
    source.metadata.files["tokenizer_config.json"] = tokenizer_config.dump(2) + "\n";
  source.config.trained_context = declared_max_length(source.metadata, model.context);
}

// A run puts one prompt before every text, or none, and compares vectors by their cosine.
Json settings_after_training(const std::string& prompt) {
  return {{"prompts", {{"query", prompt}, {"document", prompt}}},
          {"default_prompt_name", prompt.empty() ? Json() : Json("query")},
          {"similarity_fn_name", "cosine"}};
}

}  // namespace

void read_embedder(const fs::path& folder, StoredModel& source) {
  const fs::path list = folder / "modules.json";
  ModelConfig& model = source.config.model;
  if (!fs::exists(list)) return;
  // A classifier may still have the files of the embedder that it was trained from.
  if (!model.labels.empty() &&
      member(source.metadata.json(kEmbedderSettings), "model_type") != "CrossEncoder")
    return;
  const NamePatterns& vouched = source.config.init_ignore;
  const auto stages = read_stages(list, vouched);
  if (model.labels.empty() == (stages.size() < 2)) {
    refuse("{}: an embedder needs a Pooling stage, and a reranker has none", list.string());
  }
  const bool has_prompt = read_model_settings(folder, source);
  for (const auto& [kind, place] : stages) {
    if (kind == "Transformer") read_first_stage(folder, source);
    if (kind == "Pooling") {
      model.pooling = read_pooling(place / "config.json", has_prompt, vouched);
      source.metadata.files[kPoolingSettings] = read_file(place / "config.json");
    }
    if (kind == "Normalize") {
      check_normalize(place / "config.json", vouched);
      model.normalize = true;
    }
  }
}

// In the older form, which every version reads.
void write_embedder(const StoredModel& source, std::map<std::string, std::string>& files) {
  const ModelConfig& model = source.config.model;
  if (!model.is_embedder()) {
    if (source.stored_vocabulary && !model.labels.empty())
      return;  // a reranker that passes through
    for (const std::string& name : embedder_files()) files.erase(name);
    files.erase(kPoolingSettings);
    return;
  }
  const auto write = [&](const char* name, const Json& json) { files[name] = json.dump(2) + "\n"; };
  Json stages;
  for (const std::string type : {"Transformer", "Pooling", "Normalize"}) {
    if (type == "Normalize" && !model.normalize) continue;
    stages.push_back({{"idx", stages.size()},
                      {"name", std::to_string(stages.size())},
                      {"path", stages.empty() ? "" : fmt::format("{}_{}", stages.size(), type)},
                      {"type", "sentence_transformers.models." + type}});
  }
  write("modules.json", stages);
  Json pooling = {{"word_embedding_dimension", model.width}};
  for (const PoolingName& known : kPoolingNames) pooling[known.flag] = model.pooling == known.kind;
  // This matters to the prompts that a caller may choose by name.
  if (member(source.metadata.json(kPoolingSettings), "include_prompt") == false)
    pooling["include_prompt"] = false;
  write(kPoolingSettings, pooling);
  write(kFirstStageSettings, {{"max_seq_length", input_limit(source)}, {"do_lower_case", false}});
  if (was_trained_here(source) && source.tokenizer && files.contains(kEmbedderSettings))
    write(kEmbedderSettings, settings_after_training(source.tokenizer->default_prompt()));
}

}  // namespace tapeformer
