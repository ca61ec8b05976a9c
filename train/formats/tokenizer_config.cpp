#include "train/formats/tokenizer_config.h"

#include <algorithm>

#include "train/tokenizers/vocabulary_json.h"

namespace tapeformer {
namespace {

// Before added_tokens_decoder, a folder's tokens were in two files of their own.
Json tokenizer_settings_in(const ModelMetadata& metadata) {
  Json settings = metadata.json("tokenizer_config.json");
  if (settings.contains("added_tokens_decoder")) return settings;
  settings.update(metadata.json("special_tokens_map.json"));
  const Json additions = metadata.json("added_tokens.json");
  for (const auto& entry : additions.items())
    settings["added_tokens_decoder"][entry.value().dump()] = entry.key();
  return settings;
}

// A token is written as a string, or as an object with that as its content.
std::string content_of(const Json& token) {
  const Json& content = token.is_object() ? member(token, "content") : token;
  return content.is_string() ? content.get<std::string>() : "";
}

// Calls `visit` on each step of this type in a stage, which may be a Sequence of steps.
void for_steps(Json& stage, std::string_view type, const std::function<void(Json&)>& visit) {
  if (member(stage, "type") == type) return visit(stage);
  if (!stage.is_structured()) return;
  for (Json& inner : stage) for_steps(inner, type, visit);
}

bool is_word_piece(const std::string& kind) { return kind == "Bert" || kind == "MPNet"; }

void set_bert_normalizer(Json& document, const Json& settings) {
  for_steps(document["normalizer"], "BertNormalizer", [&](Json& step) {
    step["lowercase"] = member(settings, "do_lower_case") != false;
    step["strip_accents"] = member(settings, "strip_accents");
    step["handle_chinese_chars"] = member(settings, "tokenize_chinese_chars") != false;
  });
}

// Whether a text's first word gets the space that later words have. T5's always does.
void set_prefix_space(Json& document, const Json& settings, const std::string& kind) {
  const Json& wanted = member(settings, "add_prefix_space");
  if (wanted.is_boolean())
    for_steps(document["pre_tokenizer"], "ByteLevel",
              [&](Json& step) { step["add_prefix_space"] = wanted; });
  if (kind != "Llama" && kind != "XLMRoberta") return;
  const Json& legacy = member(settings, "legacy");  // a space also follows each special token
  if (wanted != false && (kind != "Llama" || !legacy.is_boolean())) return;
  for (const char* stage : {"pre_tokenizer", "decoder"}) {
    for_steps(document[stage], "Metaspace", [&](Json& step) {
      step["prepend_scheme"] = wanted == false ? "never" : legacy == false ? "first" : "always";
      step.erase("add_prefix_space");
    });
  }
  if (wanted != false) return;
  // Older files have a normalizer that adds the space, and a decoder that removes it.
  for_steps(document["normalizer"], "Prepend", [](Json& step) { step["prepend"] = ""; });
  for_steps(document["decoder"], "Strip", [](Json& step) { step["start"] = 0; });
}

// The tokens that the settings name are matched whole in a text, even if the document omits them.
void add_declared_tokens(Json& document, const Json& settings, const Tokenizer& tokenizer,
                         int64_t rows) {
  std::map<std::string, size_t> places;
  for (const Json& token : member(document, "added_tokens"))
    places.emplace(content_of(token), places.size());
  int64_t next = tokenizer.size();
  const auto add = [&](const Json& declared, bool special) {
    const std::string content = content_of(declared);
    if (content.empty() || places.contains(content)) return;
    const std::optional<int32_t> known = id_in_vocabulary(document.at("model"), content);
    if (!known && next >= rows) return;
    places.emplace(content, document["added_tokens"].size());
    document["added_tokens"].push_back({{"id", known ? *known : next++},
                                        {"content", content},
                                        {"special", special},
                                        {"normalized", !special},
                                        {"lstrip", false},
                                        {"rstrip", false},
                                        {"single_word", false}});
  };
  std::vector<Json> specials;
  for (const auto& entry : settings.items()) {
    if (entry.key().ends_with("_token")) specials.push_back(entry.value());
    if (entry.key().ends_with("_special_tokens"))
      specials.insert(specials.end(), entry.value().begin(), entry.value().end());
  }
  std::map<int64_t, Json> by_id;
  for (const auto& entry : member(settings, "added_tokens_decoder").items())
    by_id[Json::parse(entry.key()).get<int64_t>()] = entry.value();
  for (const auto& entry : by_id) {
    const Json& declared = entry.second;
    add(declared, std::ranges::count(specials, content_of(declared), content_of) > 0);
    const auto place = places.find(content_of(declared));
    for (const char* flag : {"special", "normalized", "lstrip", "rstrip", "single_word"}) {
      if (place != places.end() && member(declared, flag).is_boolean())
        document["added_tokens"][place->second][flag] = declared[flag];
    }
  }
  for (const Json& declared : specials) add(declared, true);
}

// These classes put their own tokens around a text, whatever the document says.
void set_frame(Json& document, const Json& settings, const Tokenizer& tokenizer,
               const std::string& kind) {
  const bool is_bert = kind == "Bert";
  if (!is_bert && kind != "Roberta" && kind != "XLMRoberta" && kind != "MPNet") return;
  const auto token = [&](const char* key, const char* usual) {
    const std::string name = member(settings, key).is_null() ? usual : content_of(settings[key]);
    const std::optional<int32_t> id = id_in_vocabulary(document.at("model"), name);
    return std::pair(name, id.value_or(tokenizer.find_added(name).value_or(-1)));
  };
  const auto first =
      token(kind == "XLMRoberta" ? "bos_token" : "cls_token", is_bert ? "[CLS]" : "<s>");
  const auto last =
      token(kind == "XLMRoberta" ? "eos_token" : "sep_token", is_bert ? "[SEP]" : "</s>");
  if (const auto unknown = token("unk_token", "[UNK]"); is_word_piece(kind) && unknown.second >= 0)
    document["model"]["unk_token"] = unknown.first;
  if (first.second < 0 || last.second < 0 || tokenizer.framed({}) == Ids{first.second, last.second})
    return;
  document["post_processor"] = {
      {"type", is_bert ? "BertProcessing" : "RobertaProcessing"}, {"cls", first}, {"sep", last}};
  if (!is_bert)
    document["post_processor"].update({{"trim_offsets", true}, {"add_prefix_space", false}});
}

// Whether transformers gives the model the token types of a pair. If not, they are all 0.
bool gives_token_types(const Json& settings) {
  const Json& inputs = member(settings, "model_input_names");
  if (inputs.is_array()) return std::count(inputs.begin(), inputs.end(), "token_type_ids") > 0;
  // That is transformers 5's name for the plain class, which gave them under its name in 4.
  return !matches_any({"\"TokenizersBackend\"", "\"DistilBert*", "*Roberta*"},
                      member(settings, "tokenizer_class").dump());
}

void drop_token_types(Json& document, const Tokenizer& tokenizer) {
  const TokenizerTables& tables = tokenizer.tables();
  Json processor = {{"type", "TemplateProcessing"}, {"special_tokens", Json::object()}};
  const auto form = [&](const Ids& ids) {
    Json parts;
    for (const int32_t id : ids) {
      const std::string name = id >= 0                             ? tables.tokens[id]
                               : id == TokenizerTables::kFirstText ? "A"
                                                                   : "B";
      parts.push_back({{id >= 0 ? "SpecialToken" : "Sequence", {{"id", name}, {"type_id", 0}}}});
      if (id >= 0)
        processor["special_tokens"][name] = {{"id", name}, {"ids", {id}}, {"tokens", {name}}};
    }
    return parts;
  };
  processor["single"] = form(tokenizer.framed({TokenizerTables::kFirstText}));
  processor["pair"] = form(tables.pair.ids);
  document["post_processor"] = processor;
}

void set_cropping_side(Json& document, const Json& settings, const Tokenizer& tokenizer) {
  const Json& side = member(settings, "truncation_side");
  if (side.is_null() || (side == "left") == tokenizer.tables().crops_start) return;
  Json& truncation = document["truncation"];
  if (truncation.is_null())
    truncation = {{"max_length", INT32_MAX}, {"strategy", "LongestFirst"}, {"stride", 0}};
  truncation["direction"] = side == "left" ? "Left" : "Right";
}

}  // namespace

void account_for_tokenizer(KnownKeys& keys) {
  // Read below, or by with_declared_roles.
  keys.harmless({"tokenizer_class", "*_token", "additional_special_tokens", "extra_special_tokens",
                 "model_specific_special_tokens", "added_tokens_decoder", "model_input_names",
                 "model_max_length", "max_len", "legacy", "chat_template"});
  for (const char* flag :
       {"do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space"})
    keys.only(flag, {true, false});
  keys.only("truncation_side", {"right", "left"});
  keys.only("split_special_tokens", {false});
  keys.only("fix_mistral_regex", {false});
  keys.only("init_inputs", {Json::array()});
  // Padding, and the arguments of an earlier call, which save_pretrained records and nothing reads.
  keys.harmless({"padding_side", "pad_to_multiple_of", "pad_token_type_id", "padding", "truncation",
                 "truncation_strategy", "max_length", "max_seq_length", "stride", "return_*",
                 "add_special_tokens", "is_split_into_words", "trim_offsets", "*_token_id"});
  // For decoding, where we keep every character, and for parsing what was decoded.
  keys.harmless({"clean_up_tokenization_spaces*", "spaces_between_special_tokens", "errors",
                 "skip_special_tokens", "response_template", "response_schema"});
  // For making a tokenizer.json from other files. It holds their outcome.
  keys.harmless({"do_basic_tokenize",
                 "never_split",
                 "keep_accents",
                 "remove_space",
                 "lowercase",
                 "do_lowercase",
                 "lower_case",
                 "clean_text",
                 "handle_chinese_chars",
                 "wordpieces_prefix",
                 "extra_ids",
                 "sp_model_kwargs",
                 "offset",
                 "mask_token_sent",
                 "from_slow",
                 "separate_vocabs",
                 "source_lang",
                 "target_lang",
                 "use_default_system_prompt",
                 "vocab_size"});
  // Where it came from, and how it was loaded.
  keys.harmless({"name_or_path",
                 "*_file",
                 "auto_map",
                 "processor_class",
                 "backend",
                 "use_fast",
                 "is_fast",
                 "fast",
                 "is_local",
                 "local_files_only",
                 "files_loaded",
                 "cache_dir",
                 "revision",
                 "trust_remote_code",
                 "_commit_hash",
                 "_from_*",
                 "from_tf",
                 "verbose",
                 "device*",
                 "dtype",
                 "torch_dtype",
                 "num_labels",
                 "problem_type",
                 "config",
                 "model_type",
                 "tokenizer_type",
                 "special_tokens",
                 "transformers_version",
                 "unsloth_*",
                 "tool_parser_type",
                 "base_chat_template",
                 "tapeformer_*"});
  // Whisper's, for laying out the targets of training, which our task does.
  keys.harmless({"language", "task", "predict_timestamps"});
}

std::string tokenizer_class_of(const ModelMetadata& metadata) {
  if (!metadata.files.contains("tokenizer_config.json")) return "";
  const Json config = metadata.json("config.json");
  Json given = member(metadata.json("tokenizer_config.json"), "tokenizer_class");
  if (!given.is_string()) given = member(config, "tokenizer_class");
  if (!given.is_string()) {
    const Json by_type = {{"bert", "Bert"},        {"distilbert", "Bert"},
                          {"roberta", "Roberta"},  {"xlm-roberta", "XLMRoberta"},
                          {"gpt2", "GPT2"},        {"opt", "GPT2"},
                          {"qwen2", "Qwen2"},      {"qwen3", "Qwen2"},
                          {"whisper", "Whisper"},  {"mpnet", "MPNet"},
                          {"gpt_neox", "GPTNeoX"}, {"bart", "Roberta"}};
    return by_type.value(config.value("model_type", ""), "");
  }
  std::string name = given;
  name = name.substr(0, name.find("Tokenizer"));
  if (name == "DistilBert" || name == "Electra") return "Bert";
  if (name == "Bart") return "Roberta";
  return name == "PreTrained" ? "" : name;
}

Tokenizer configured(const Tokenizer& tokenizer, const ModelMetadata& metadata, int64_t rows) try {
  const Json settings = tokenizer_settings_in(metadata);
  if (settings.empty()) return tokenizer;
  const std::string kind = tokenizer_class_of(metadata);
  // Each pass sees the tokenizer that the one before made. Most change nothing.
  Tokenizer result = tokenizer;
  Json document = Json::parse(tokenizer.json());
  for (const char* stage : {"normalizer", "pre_tokenizer", "decoder"})
    document.emplace(stage, nullptr);
  Json before = document;
  const auto rebuild = [&] {
    if (document == before) return;
    result = Tokenizer::adopt(document.dump(), "tokenizer.json, under tokenizer_config.json");
    before = document;
  };
  if (is_word_piece(kind)) set_bert_normalizer(document, settings);
  if (!kind.empty()) set_prefix_space(document, settings, kind);
  add_declared_tokens(document, settings, result, rows);
  set_cropping_side(document, settings, result);
  rebuild();
  set_frame(document, settings, result, kind);
  rebuild();
  const bool reads_types = member(metadata.json("config.json"), "model_type") == "bert";
  if (reads_types && !gives_token_types(settings)) drop_token_types(document, result);
  rebuild();
  return result;
} catch (const Json::exception& error) {
  refuse("tokenizer_config.json cannot be read: {}", error.what());
}

Tokenizer without_special_tokens_past(const Tokenizer& tokenizer, int64_t rows) {
  if (tokenizer.size() <= rows) return tokenizer;
  for (auto id = static_cast<int32_t>(rows); id < tokenizer.size(); ++id) {
    if (!tokenizer.is_special(id) || std::ranges::count(tokenizer.framed({}, {}).ids, id) > 0 ||
        std::ranges::count(tokenizer.framed({}), id) > 0)
      return tokenizer;
  }
  Json document = Json::parse(tokenizer.json());
  Json& vocabulary = document["model"]["vocab"];
  if (!vocabulary.is_object()) return tokenizer;
  Json kept = Json::array();
  for (const Json& token : member(document, "added_tokens")) {
    if (member(token, "id") < rows) {
      kept.push_back(token);
    } else {
      vocabulary.erase(content_of(token));
    }
  }
  document["added_tokens"] = kept;
  return Tokenizer::adopt(document.dump(), "tokenizer.json");
}

std::optional<int64_t> declared_max_length(const ModelMetadata& metadata, int64_t context) {
  const Json settings = metadata.json("tokenizer_config.json");
  const Json& limit =
      member(settings, settings.contains("model_max_length") ? "model_max_length" : "max_len");
  if (!limit.is_number_unsigned() || limit == 0 || limit > context) return std::nullopt;
  return limit.get<int64_t>();
}

}  // namespace tapeformer
