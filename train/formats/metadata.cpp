#include "train/formats/metadata.h"

#include <algorithm>

#include "train/formats/generation_config.h"

namespace tapeformer {
namespace {

constexpr const char* kMoreTemplates = "additional_chat_templates";

// A token's name is a string, or an object with that as its content.
std::optional<int32_t> id_of_name(const Tokenizer& tokenizer, const Json& token) {
  const Json& name = token.is_object() ? member(token, "content") : token;
  if (!name.is_string()) return std::nullopt;
  if (const auto added = tokenizer.find_added(name.get<std::string>())) return added;
  const auto found = tokenizer.tables().ids.find(name.get<std::string>());
  return found != tokenizer.tables().ids.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace

Json ModelMetadata::json(const std::string& file) const {
  const auto found = files.find(file);
  if (found == files.end()) return Json::object();
  Json document = parse_json(found->second, file);
  if (!document.is_object()) refuse("{}: this is not a JSON object", file);
  return document;
}

std::string model_class_in(const Json& config) {
  const Json& classes = member(config, "architectures");
  return classes.is_array() && !classes.empty() && classes[0].is_string()
             ? classes[0].get<std::string>()
             : "";
}

Json ModelMetadata::generation_config() const {
  return json(files.contains("generation_config.json") ? "generation_config.json" : "config.json");
}

std::string ModelMetadata::chat_template() const {
  if (const auto file = files.find("chat_template.jinja"); file != files.end()) return file->second;
  const Json given = member(json("tokenizer_config.json"), "chat_template");
  for (const Json& entry : given.is_array() ? given : Json::array()) {
    if (member(entry, "name") == "default" && member(entry, "template").is_string())
      return entry["template"];
  }
  return given.is_string() ? given.get<std::string>() : "";
}

void ModelMetadata::declare_ends(const Ids& ids) {
  // Beside this file, an older model's settings in config.json would no longer count.
  Json settings = json("generation_config.json");
  const Json given = generation_config();
  for (const auto& entry : given.items()) {
    if (entry.key().ends_with("_token_id") || matches_any(decoding_keys(), entry.key()))
      settings[entry.key()] = entry.value();
  }
  settings["eos_token_id"] = ids;
  settings.erase("_from_model_config");
  files["generation_config.json"] = settings.dump(2) + "\n";
}

int64_t ModelMetadata::bytes() const {
  int64_t total = 0;
  for (const auto& file : files) total += std::ssize(file.second);
  for (const auto* tensors : {&unused_tensors, &later_positions}) {
    for (const RawTensor& tensor : *tensors) total += std::ssize(tensor.bytes.view);
  }
  return total;
}

const std::vector<std::string>& tokenizer_files() {
  static const std::vector<std::string> names = {"tokenizer_config.json", "special_tokens_map.json",
                                                 "chat_template.jinja", kMoreTemplates};
  return names;
}

const std::vector<std::string>& embedder_files() {
  static const std::vector<std::string> names = {"modules.json", "sentence_bert_config.json",
                                                 "1_Pooling", "config_sentence_transformers.json"};
  return names;
}

const std::vector<std::string>& model_files() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> all = {"config.json",
                                    "generation_config.json",
                                    "tokenizer.json",
                                    "added_tokens.json",
                                    "vocab.json",
                                    "vocab.txt",
                                    "merges.txt",
                                    "spiece.model",
                                    "tokenizer.model",
                                    "source.spm",
                                    "target.spm",
                                    "preprocessor_config.json",
                                    "processor_config.json",
                                    "normalizer.json"};
    all.insert(all.end(), tokenizer_files().begin(), tokenizer_files().end());
    all.insert(all.end(), embedder_files().begin(), embedder_files().end());
    return all;
  }();
  return names;
}

ModelMetadata read_metadata(const std::filesystem::path& folder,
                            const std::vector<std::string>& names) {
  namespace fs = std::filesystem;
  constexpr int64_t kLargestConfig = 1 << 20;
  constexpr int64_t kLargestFile = 256 << 20;
  ModelMetadata metadata;
  for (const std::string& name : names) {
    if (name == kMoreTemplates && fs::is_directory(folder / name)) {
      for (const fs::path& file : fs::directory_iterator(folder / name))
        metadata.files[name / file.filename()] = read_file(file, kLargestConfig);
    } else if (fs::exists(folder / name) && name != "1_Pooling") {  // which is written afresh
      metadata.files[name] =
          read_file(folder / name, name == "config.json" ? kLargestConfig : kLargestFile);
      if (name.ends_with("config.json")) parse_json(metadata.files[name], folder / name);
    }
  }
  return metadata;
}

Tokenizer with_declared_roles(const Tokenizer& tokenizer, const ModelMetadata& metadata) {
  const std::array by_name = {metadata.json("tokenizer_config.json"),
                              metadata.json("special_tokens_map.json")};
  const std::array by_id = {metadata.json("generation_config.json"), metadata.json("config.json")};
  TokenRoles roles;
  for (const std::string role : {"eos", "bos", "pad", "mask", "decoder_start"}) {
    const auto add = [&](int64_t id) {
      if (id >= 0 && id < tokenizer.size() && std::ranges::count(roles[role], id) == 0)
        roles[role].push_back(static_cast<int32_t>(id));
    };
    for (const Json& file : by_name)
      add(id_of_name(tokenizer, member(file, role + "_token")).value_or(-1));
    for (const Json& file : by_id) {
      for (const Json& id : member(file, role + "_token_id"))
        add(id.is_number_integer() ? id.get<int64_t>() : -1);
    }
  }
  for (const std::string role : {"suppress", "begin_suppress"}) {
    const Json& file = by_id[by_id[0].contains(role + "_tokens") ? 0 : 1];
    for (const Json& id : member(file, role + "_tokens")) {
      if (id.is_number_unsigned() && id < tokenizer.size()) roles[role].push_back(id);
    }
  }
  // A decoder's classifier reads the last token that is not config.json's padding.
  const Json& padding = member(by_id[1], "pad_token_id");
  if (model_class_in(by_id[1]).ends_with("ForSequenceClassification") &&
      padding.is_number_unsigned() && padding < tokenizer.size())
    roles["classifier_pad"] = {padding.get<int32_t>()};
  // Other encoder-decoders read a text and its end token alone, whatever their tokenizer adds.
  if (member(by_id[1], "model_type") == "bart") roles["opening"] = tokenizer.tables().before;
  const Json embedder = metadata.json("config_sentence_transformers.json");
  const Json& name = member(embedder, "default_prompt_name");
  const Json prompt =
      name.is_string() ? member(member(embedder, "prompts"), name.get<std::string>()) : Json();
  return tokenizer.with_roles(roles, metadata.chat_template())
      .with_default_prompt(prompt.is_string() ? prompt.get<std::string>() : "");
}

}  // namespace tapeformer
