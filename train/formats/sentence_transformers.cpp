#include "train/formats/sentence_transformers.h"

namespace tapeformer {
namespace {

struct PoolingName {
  Pooling kind;
  const char *name, *flag;  // in the newer files, and in the older
};
constexpr std::array<PoolingName, 3> kPoolingNames = {
    {{Pooling::kFirst, "cls", "pooling_mode_cls_token"},
     {Pooling::kMean, "mean", "pooling_mode_mean_tokens"},
     {Pooling::kLast, "lasttoken", "pooling_mode_lasttoken"}}};

Json json_in(const std::filesystem::path& file) {
  return parse_json(read_file(file, 1 << 20), file);
}

Pooling read_pooling(const std::filesystem::path& file) {
  const Json json = json_in(file);
  Json modes = Json::array();
  for (const Json& mode : member(json, "pooling_mode")) modes.push_back(mode);
  for (const auto& entry : json.items()) {
    if (entry.key().starts_with("pooling_mode_") && entry.value() == true)
      modes.push_back(entry.key());
  }
  for (const PoolingName& known : kPoolingNames) {
    if (modes.size() == 1 && (modes[0] == known.name || modes[0] == known.flag)) return known.kind;
  }
  refuse("{}: the pooling {} is not supported, only one of cls, mean and lasttoken", file.string(),
         modes.dump());
}

}  // namespace

void read_embedder(const std::filesystem::path& folder, ModelSource& source) {
  const std::filesystem::path list = folder / "modules.json";
  ModelConfig& model = source.config.model;
  if (!std::filesystem::exists(list) || !model.labels.empty()) return;
  for (const Json& stage : json_in(list)) {
    if (!member(stage, "type").is_string() || !member(stage, "path").is_string())
      refuse("{}: each stage needs a type and a path", list.string());
    const std::string type = stage["type"];
    if (type.ends_with(".Pooling")) {
      model.pooling = read_pooling(folder / stage["path"].get<std::string>() / "config.json");
    } else if (type.ends_with(".Normalize")) {
      model.normalize = true;
    } else if (!type.ends_with(".Transformer")) {
      refuse("{}: the stage {} is not supported, only Transformer, Pooling and Normalize",
             list.string(), type);
    }
  }
  const Json settings = source.description.json("sentence_bert_config.json");
  if (member(settings, "do_lower_case") == true)
    refuse("{}: do_lower_case in sentence_bert_config.json is not supported", folder.string());
  if (member(source.description.json("config_sentence_transformers.json"), "default_prompt_name")
          .is_string())
    refuse("{}: default_prompt_name in config_sentence_transformers.json is not supported",
           folder.string());
  for (const Json& limit :
       {member(source.description.json("tokenizer_config.json"), "model_max_length"),
        member(settings, "max_seq_length")}) {
    if (limit.is_number_integer() && limit > 0 && limit <= model.context)
      source.training_context = limit;
  }
}

// In the older form, which every version reads.
void write_embedder(const ModelSource& source, std::map<std::string, std::string>& files) {
  const ModelConfig& model = source.config.model;
  if (!model.is_embedder()) {
    if (source.stored_vocabulary && !model.labels.empty())
      return;  // a reranker that passes through
    for (const std::string& name : embedder_files()) files.erase(name);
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
  write("1_Pooling/config.json", pooling);
  write("sentence_bert_config.json",
        {{"max_seq_length", source.training_context > 0 ? source.training_context : model.context},
         {"do_lower_case", false}});
}

}  // namespace tapeformer
