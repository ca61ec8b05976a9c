#include "train/formats/hugging_face_files.h"

#include <algorithm>

#include "train/config/config_keys.h"
#include "train/formats/exported_tokenizer.h"
#include "train/formats/generation_config.h"
#include "train/formats/sentence_transformers.h"
#include "train/tasks/kinds.h"
#include "train/tasks/transcriber.h"

namespace tapeformer {
namespace {

constexpr int32_t kAbsent = SpecialTokens::kAbsent;

// Fills in the ids that `settings` lacks. Each token at which we stop must be among its ends.
void add_token_ids(Json& settings, const StoredModel& source, bool is_own) {
  const bool two_stacks = source.config.model.family == Family::kEncoderDecoder;
  const std::optional<SpecialTokens> special(source.tokenizer);
  if (special && special->end != kAbsent && !source.stored_vocabulary) {
    const Json given = member(settings, "eos_token_id");
    const auto is_given = [&](int32_t id) {
      return std::find(given.begin(), given.end(), id) != given.end();
    };
    if (!std::ranges::all_of(special->ends, is_given))
      settings["eos_token_id"] =
          special->ends.size() > 1 ? Json(special->ends) : Json(special->end);
  }
  if (!is_own) return;
  if (special && special->end != kAbsent) set_unless_given(settings, "eos_token_id", special->end);
  if (special && padding_id(*source.tokenizer) != kAbsent)
    set_unless_given(settings, "pad_token_id", padding_id(*source.tokenizer));
  if (!two_stacks) return;
  set_unless_given(settings, "decoder_start_token_id", special ? std::max(0, special->start) : 0);
  set_unless_given(settings, "pad_token_id", settings["decoder_start_token_id"]);
}

// The config.json that the model came with, changed only where the model has changed since.
Json updated_config(const ArchitectureMatch& now, const StoredModel& source) {
  Json json = source.metadata.json("config.json");
  const Json then = match(*now.architecture, read_model_config(*now.architecture, json)).json;
  for (const auto& [key, value] : now.json.items()) {
    // Some settings have one key in transformers 4 and another in 5. Dropout rates stay as they
    // were.
    const bool missing =
        !json.contains(key) && !value.is_null() && key.find("drop") == std::string::npos;
    if (missing || value != member(then, key)) json[key] = value;
  }
  // A class whose head we do not use, such as BertForQuestionAnswering, passes through as it is.
  if (!source.stored_vocabulary) {
    for (const char* key :
         {"id2label", "label2id", "num_labels", "_num_labels", "problem_type", "architectures"}) {
      json.erase(key);
      if (now.json.contains(key)) json[key] = now.json[key];
    }
  } else if (const Json before = source.metadata.json("config.json");
             before.contains("architectures")) {
    json["architectures"] = before["architectures"];
  }
  // The first would be a path on someone's machine. The second tells a folder that transformers
  // saved.
  for (const char* key : {"_name_or_path", "transformers_version", kFormatKey}) json.erase(key);
  return json;
}

void describe_classifier(Json& json, const StoredModel& source) {
  const ModelConfig& model = source.config.model;
  if (model.labels.empty() || model.pooling == Pooling::kNone) return;
  if (source.tokenizer && model.family == Family::kDecoder) {
    const std::optional<int32_t> padding = classifier_padding_id(*source.tokenizer);
    json["pad_token_id"] = padding ? Json(*padding) : Json();
  }
  constexpr const char* kSigmoids = "multi_label_classification";
  if (member(json, "problem_type") == kSigmoids) json.erase("problem_type");  // of its base model
  if (const LabelLoss loss = source.config.objective.loss;
      loss == LabelLoss::kBinary || loss == LabelLoss::kMultiLabel)
    json["problem_type"] = kSigmoids;
  if (model.labels.size() > 1) return;
  set_unless_given(json, "problem_type", "regression");
  // Without these, a CrossEncoder would put the score through a sigmoid.
  json["sbert_ce_default_activation_function"] = json["sentence_transformers"]["activation_fn"] =
      "torch.nn.modules.linear.Identity";
}

Json model_settings(const ArchitectureMatch& match, const StoredModel& source,
                    std::optional<NumberFormat> format) {
  const bool imported = came_as(*match.architecture, source);
  Json json = imported ? updated_config(match, source) : match.json;
  // Left out, the token ids would default to those of the type's published model.
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (!imported) set_unless_given(json, key, nullptr);
  }
  add_token_ids(json, source, !imported);
  if (!source.stored_vocabulary) describe_classifier(json, source);
  // A model that only passes through loads in the type that it did, unless another is asked for.
  if (format || !imported || !source.stored_vocabulary) {
    const auto index = static_cast<size_t>(format.value_or(NumberFormat::kF32));
    json["dtype"] = json["torch_dtype"] = std::array{"float32", "float16", "bfloat16"}.at(index);
  }
  json[kObjectiveKey] = {{"kind", built_in_name(source.config)},
                         {"mask_rate", value_of(source.config, "objective.mask_rate")},
                         {"mean_span", value_of(source.config, "objective.mean_span")}};
  if (const auto language = trained_language(source)) json[kObjectiveKey]["language"] = *language;
  if (!source.config.data.format_1_tokens) json[kFormatKey] = 2;
  json.erase(kRolesKey);
  if (!source.config.data.roles.empty()) json[kRolesKey] = source.config.data.roles;
  // With these, transformers would put the base model's prompt before a text or a transcript.
  if (was_trained_here(source)) {
    for (const char* key : {"task_specific_params", "prefix", "forced_decoder_ids"})
      json.erase(key);
  }
  return json;
}

// Told no language, transformers guesses one for each clip.
void describe_language(Json& settings, const Tokenizer& tokenizer, const std::string& language) {
  const SpeechTokens tokens(tokenizer);
  Json languages;
  for (const auto& [code, id] : tokens.languages) languages[tokenizer.bytes_of(id)] = id;
  set_unless_given(settings, "lang_to_id", languages);
  set_unless_given(settings, "task_to_id", {{"transcribe", tokens.transcribe}});
  set_unless_given(settings, "no_timestamps_token_id", tokens.no_timestamps);
  set_unless_given(settings, "decoder_start_token_id", tokens.start);
  settings.update({{"language", language}, {"task", "transcribe"}, {"is_multilingual", true}});
  settings.erase("forced_decoder_ids");
}

std::string task_template(const StoredModel& source) {
  return source.tokenizer ? make_task(source.config, *source.tokenizer)->prompting().chat_template()
                          : "";
}

// Readers apply any chat template that they find: sentence-transformers does so even for a
// reranker. So only the one that training used stays in force.
void describe_chat_template(const StoredModel& source, Json& settings,
                            std::map<std::string, std::string>& files) {
  const std::string own = task_template(source), before = source.metadata.chat_template();
  if (own.empty() && (source.config.model.predicts_tokens() || source.stored_vocabulary)) return;
  if (!before.empty() && before != own) settings["base_chat_template"] = before;
  settings.erase("chat_template");
  if (!own.empty()) settings["chat_template"] = own;
  // We also give a template the tokens that only config.json names, and transformers does not.
  for (const auto& [role, ids] : own.empty() ? TokenRoles() : source.tokenizer->roles()) {
    const std::string variable = role + "_token";
    if (!ids.empty() && own.find(variable) != std::string::npos)
      set_unless_given(settings, variable.c_str(), source.tokenizer->bytes_of(ids.front()));
  }
  std::erase_if(files, [](const auto& file) { return file.first.ends_with(".jinja"); });
}

}  // namespace

void set_unless_given(Json& json, const char* key, const Json& value) {
  if (member(json, key).is_null()) json[key] = value;
}

int32_t padding_id(const Tokenizer& tokenizer) {
  const SpecialTokens special(tokenizer);
  return special.pad != kAbsent ? special.pad : special.end;
}

std::optional<int32_t> classifier_padding_id(const Tokenizer& tokenizer) {
  // An imported classifier passes over its own padding token here too.
  const auto own = tokenizer.roles().find("classifier_pad");
  if (own != tokenizer.roles().end() && !own->second.empty()) return own->second[0];
  const TokenizerTables& tables = tokenizer.tables();
  for (const int32_t id : joined({{padding_id(tokenizer)}, tables.special})) {
    if (id != kAbsent && std::ranges::count(tables.after, id) == 0) return id;
  }
  return std::nullopt;
}

bool was_trained_here(const StoredModel& source) { return source.data_fingerprint != 0; }

std::optional<std::string> trained_language(const StoredModel& source) {
  if (source.config.model.input() != InputKind::kAudio || !source.tokenizer) return std::nullopt;
  std::string code = was_trained_here(source)
                         ? case_folded(source.config.objective.language)
                         : declared_language(source.metadata, *source.tokenizer).value_or("");
  if (!SpeechTokens(*source.tokenizer).languages.contains(code)) return std::nullopt;
  return code;
}

bool came_as(const Architecture& architecture, const StoredModel& source) {
  return member(source.metadata.json("config.json"), "model_type") == architecture.model_type;
}

std::string chat_template_of(const StoredModel& source) {
  const std::string own = task_template(source);
  return own.empty() && source.config.model.predicts_tokens() ? source.metadata.chat_template()
                                                              : own;
}

Json generation_settings(const StoredModel& source) {
  const ModelMetadata& metadata = source.metadata;
  const bool is_own = !metadata.files.contains("config.json");
  const bool has_file = metadata.files.contains("generation_config.json");
  Json settings = metadata.json("generation_config.json");
  // An older model keeps these in config.json, where they would not count beside this file.
  const Json given = metadata.generation_config();
  for (const char* key :
       {"repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens",
        "begin_suppress_tokens", "forced_bos_token_id", "min_length", "min_new_tokens",
        "forced_eos_token_id", "num_beams", "length_penalty", "early_stopping"}) {
    if (!member(given, key).is_null()) settings[key] = given[key];
  }
  add_token_ids(settings, source, !has_file);
  if (!source.tokenizer) return settings;
  const std::shared_ptr<const Task> task = make_task(source.config, *source.tokenizer);
  const ModelConfig& model = source.config.model;
  // By default, generate() gives up after 20 tokens.
  if (is_own || (!source.stored_vocabulary &&
                 (task->prompting().answers() || !task->prompting().chat_template().empty())))
    settings["max_length"] = model.context;
  if (is_own && model.family == Family::kDecoder)
    settings["bos_token_id"] = task->prompting().prompt({}).tokens[0];
  if (const auto language = trained_language(source))
    describe_language(settings, *source.tokenizer, *language);
  // With this, transformers would take the file for a copy of config.json, and drop our changes.
  if (settings != metadata.json("generation_config.json")) settings.erase("_from_model_config");
  return settings;
}

std::map<std::string, std::string> files_beside_weights(const ArchitectureMatch& match,
                                                        const StoredModel& source,
                                                        std::optional<NumberFormat> format) {
  std::map<std::string, std::string> files = source.metadata.files;
  const auto write = [&](const char* name, const Json& json) { files[name] = json.dump(2) + "\n"; };
  write("config.json", model_settings(match, source, format));

  // An imported model with no such file keeps its generation settings in config.json.
  const Json generation = generation_settings(source);
  if (source.config.model.family != Family::kEncoder && source.config.model.predicts_tokens() &&
      (files.contains("generation_config.json") || generation.contains("max_length") ||
       generation.contains("language")))
    write("generation_config.json", generation);

  Json settings = tokenizer_settings(source, came_as(*match.architecture, source));
  describe_chat_template(source, settings, files);
  if (!settings.empty()) write("tokenizer_config.json", settings);
  if (source.tokenizer) files["tokenizer.json"] = tokenizer_for_folder(source);
  write_embedder(source, files);
  return files;
}

void write_files(const std::filesystem::path& folder,
                 const std::map<std::string, std::string>& files) {
  for (const auto& [name, contents] : files) {
    std::filesystem::create_directories((folder / name).parent_path());
    write_file(folder / name, contents);
  }
}

}  // namespace tapeformer
