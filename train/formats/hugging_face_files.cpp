#include "train/formats/hugging_face_files.h"

#include <algorithm>

#include "train/config/config_keys.h"
#include "train/formats/sentence_transformers.h"
#include "train/tasks/task.h"

namespace tapeformer {
namespace {

constexpr int32_t kAbsent = SpecialTokens::kAbsent;

void set_unless_given(Json& json, const char* key, const Json& value) {
  if (member(json, key).is_null()) json[key] = value;
}

// Fills in the ids that `settings` lacks. The end token that training used must be among its ends.
void add_token_ids(Json& settings, const ModelSource& source, bool is_own) {
  const bool two_stacks = source.config.model.family == Family::kEncoderDecoder;
  const std::optional<SpecialTokens> special(source.tokenizer);
  if (special && special->end != kAbsent && !source.stored_vocabulary) {
    const Json given = member(settings, "eos_token_id");
    if (std::find(given.begin(), given.end(), special->end) == given.end())
      settings["eos_token_id"] =
          special->ends.size() > 1 ? Json(special->ends) : Json(special->end);
  }
  if (!is_own) return;
  if (special && special->end != kAbsent) set_unless_given(settings, "eos_token_id", special->end);
  if (special && std::max(special->pad, special->end) != kAbsent)
    set_unless_given(settings, "pad_token_id",
                     special->pad != kAbsent ? special->pad : special->end);
  if (!two_stacks) return;
  set_unless_given(settings, "decoder_start_token_id", special ? std::max(0, special->start) : 0);
  set_unless_given(settings, "pad_token_id", settings["decoder_start_token_id"]);
}

// The config.json that the model came with, changed only where the model has changed since.
Json updated_config(const Match& now, const ModelSource& source) {
  Json json = source.description.json("config.json");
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
  } else if (const Json before = source.description.json("config.json");
             before.contains("architectures")) {
    json["architectures"] = before["architectures"];
  }
  // The first would be a path on someone's machine. The second tells a folder that transformers
  // saved.
  for (const char* key : {"_name_or_path", "transformers_version", kFormatKey}) json.erase(key);
  return json;
}

void describe_classifier(Json& json, const ModelSource& source) {
  const ModelConfig& model = source.config.model;
  if (model.labels.empty() || model.pooling == Pooling::kNone) return;
  // transformers finds a decoder's last token by the padding after it.
  if (const std::optional<SpecialTokens> special(source.tokenizer);
      special && model.family == Family::kDecoder)
    json["pad_token_id"] = special->pad != kAbsent ? special->pad : special->end;
  if (source.config.objective.loss == LabelLoss::kBinary)
    json["problem_type"] = "multi_label_classification";
  if (model.labels.size() > 1) return;
  set_unless_given(json, "problem_type", "regression");
  // Without these, a CrossEncoder would put the score through a sigmoid.
  json["sbert_ce_default_activation_function"] = json["sentence_transformers"]["activation_fn"] =
      "torch.nn.modules.linear.Identity";
}

Json model_settings(const Match& match, const ModelSource& source,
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
  json[kObjectiveKey] = {{"kind", task_kind(source.config).name},
                         {"mask_rate", value_of(source.config, "objective.mask_rate")},
                         {"mean_span", value_of(source.config, "objective.mean_span")}};
  if (!source.config.data.as_format_1) json[kFormatKey] = 2;
  return json;
}

// For the one class that takes tokenizer.json as it is. Others rebuild it, and lose characters.
void describe_plain_tokenizer(Json& settings, const ModelSource& source) {
  const ModelConfig& model = source.config.model;
  const Tokenizer& tokenizer = *source.tokenizer;
  const SpecialTokens special(tokenizer);
  settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  settings["model_max_length"] = model.context;
  set_unless_given(settings, "clean_up_tokenization_spaces", false);
  const auto named = [&](const char* name) { return tokenizer.find_added(name).value_or(kAbsent); };
  for (const auto& [key, id] : {std::pair("eos_token", special.end),
                                {"pad_token", special.pad != kAbsent ? special.pad : special.end},
                                {"mask_token", special.mask},
                                {"cls_token", named("[CLS]")},
                                {"sep_token", named("[SEP]")},
                                {"unk_token", named("[UNK]")}}) {
    if (id != kAbsent) set_unless_given(settings, key, tokenizer.bytes_of(id));
  }
  // generate() needs a batch padded on the left, which changes nothing where positions are
  // relative.
  if (model.positions == Positions::kRope) set_unless_given(settings, "padding_side", "left");
}

Json tokenizer_settings(const Match& match, const ModelSource& source) {
  Json settings = source.description.json("tokenizer_config.json");
  for (const char* path : {"name_or_path", "tokenizer_file", "special_tokens_map_file"})
    settings.erase(path);
  if (!source.tokenizer) return settings;
  if (!came_as(*match.architecture, source) || settings.empty())
    describe_plain_tokenizer(settings, source);
  const ModelConfig& model = source.config.model;
  if (!model.predicts_tokens() && !source.stored_vocabulary) {
    if (model.family == Family::kDecoder) {
      const SpecialTokens special(*source.tokenizer);
      settings["pad_token"] =
          source.tokenizer->bytes_of(special.pad != kAbsent ? special.pad : special.end);
      settings["padding_side"] = "right";
    }
    // A tagger has learnt each word with a space before it.
    if (model.pooling == Pooling::kNone && !source.tokenizer->tables().merges.pairs().empty())
      settings["add_prefix_space"] = true;
  }
  // transformers 5's name for that class, which 4 does not know.
  if (member(settings, "tokenizer_class") == "TokenizersBackend")
    settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  if (member(settings, "tokenizer_class") == "PreTrainedTokenizerFast") {
    // By default it also gives token types, which GPT-2 would add to its embeddings as tokens.
    Json inputs = {"input_ids", "attention_mask"};
    if (source.config.model.token_types > 1) inputs.push_back("token_type_ids");
    set_unless_given(settings, "model_input_names", inputs);
  }
  return settings;
}

std::string task_template(const ModelSource& source) {
  return source.tokenizer ? make_task(source.config, *source.tokenizer)->chat_template() : "";
}

}  // namespace

bool came_as(const Architecture& architecture, const ModelSource& source) {
  return member(source.description.json("config.json"), "model_type") == architecture.model_type;
}

std::string chat_template_of(const ModelSource& source) {
  const std::string own = task_template(source);
  return own.empty() ? source.description.chat_template() : own;
}

Json generation_settings(const ModelSource& source) {
  const Description& description = source.description;
  const bool is_own = !description.files.contains("config.json");
  const bool has_file = description.files.contains("generation_config.json");
  Json settings = description.json("generation_config.json");
  add_token_ids(settings, source, !has_file);
  if (!source.tokenizer) return settings;
  const std::shared_ptr<const Task> task = make_task(source.config, *source.tokenizer);
  const ModelConfig& model = source.config.model;
  // By default, generate() gives up after 20 tokens.
  if (is_own || (!source.stored_vocabulary && (task->answers() || !task->chat_template().empty())))
    settings["max_length"] = model.context;
  if (is_own && model.family == Family::kDecoder)
    settings["bos_token_id"] = task->prompt({}).tokens[0];
  // With this, transformers would take the file for a copy of config.json, and drop our changes.
  if (settings != description.json("generation_config.json")) settings.erase("_from_model_config");
  return settings;
}

std::map<std::string, std::string> files_beside_weights(const Match& match,
                                                        const ModelSource& source,
                                                        std::optional<NumberFormat> format) {
  std::map<std::string, std::string> files = source.description.files;
  const auto write = [&](const char* name, const Json& json) { files[name] = json.dump(2) + "\n"; };
  write("config.json", model_settings(match, source, format));

  // An imported model with no such file keeps its generation settings in config.json.
  const Json generation = generation_settings(source);
  if (source.config.model.family != Family::kEncoder && source.config.model.predicts_tokens() &&
      (files.contains("generation_config.json") || generation.contains("max_length")))
    write("generation_config.json", generation);

  Json settings = tokenizer_settings(match, source);
  if (const std::string own = task_template(source); !own.empty()) {
    const std::string before = source.description.chat_template();
    if (!before.empty() && before != own) settings["base_chat_template"] = before;
    settings["chat_template"] = own;
    files.erase("chat_template.jinja");
  }
  if (!settings.empty()) write("tokenizer_config.json", settings);
  if (source.tokenizer) files["tokenizer.json"] = source.tokenizer->json();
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
