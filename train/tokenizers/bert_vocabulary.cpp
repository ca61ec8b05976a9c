#include "train/tokenizers/bert_vocabulary.h"

#include <algorithm>
#include <map>

#include "train/io/files.h"
#include "train/io/json.h"
#include "train/io/text.h"

namespace tapeformer {
namespace {

constexpr int64_t kLargestVocabularyFile = 64 << 20;

// An empty object if there is no such file.
Json json_beside(const std::filesystem::path& file, const char* name) {
  const std::filesystem::path path = file.parent_path() / name;
  if (!std::filesystem::exists(path)) return Json::object();
  return parse_json(read_file(path, kLargestVocabularyFile), path.string());
}

// Others, such as the Japanese one, keep a vocab.txt too, but find their words in another way.
void check_is_bert_tokenizer(const Json& name) {
  for (const std::string model : {"Bert", "DistilBert", "Electra"}) {
    if (name.is_null() || name == model + "Tokenizer" || name == model + "TokenizerFast") return;
  }
  refuse("it is for {}, which needs a tokenizer.json", name.dump());
}

Json added_token(const std::string& content, int64_t id, bool special) {
  return {{"id", id},        {"content", content}, {"special", special},  {"normalized", !special},
          {"lstrip", false}, {"rstrip", false},    {"single_word", false}};
}

Json bert_document(const std::filesystem::path& file) {
  Json settings = json_beside(file, "special_tokens_map.json");
  settings.update(json_beside(file, "tokenizer_config.json"));
  check_is_bert_tokenizer(member(settings, "tokenizer_class"));

  Json vocabulary = Json::object();
  int64_t lines = 0;
  for (const std::string& token : split_lines(read_text(file))) vocabulary[token] = lines++;

  std::map<int64_t, Json> added;
  const Json old_additions = json_beside(file, "added_tokens.json");
  for (const auto& entry : old_additions.items()) {
    const Json& specials = member(settings, "additional_special_tokens");
    const bool special = std::count(specials.begin(), specials.end(), Json(entry.key())) > 0;
    added[entry.value().get<int64_t>()] = added_token(entry.key(), entry.value(), special);
  }
  const auto declare = [&](const char* role, const char* usual) {
    const Json given = settings.value(role, Json(usual));
    const std::string name = given.is_object() ? given.at("content") : given;
    if (!vocabulary.contains(name)) refuse("it lacks {}, the {}", name, role);
    const int64_t id = vocabulary[name];
    added[id] = added_token(name, id, true);
    return Json::array({name, id});
  };
  const Json unknown = declare("unk_token", "[UNK]");
  const Json framing = {{"type", "BertProcessing"},
                        {"cls", declare("cls_token", "[CLS]")},
                        {"sep", declare("sep_token", "[SEP]")}};
  declare("pad_token", "[PAD]");
  declare("mask_token", "[MASK]");
  for (const auto& entry : member(settings, "added_tokens_decoder").items()) {
    const int64_t id = Json::parse(entry.key());
    added[id] = added_token(entry.value().at("content"), id, false);
    added[id].update(entry.value());
  }

  Json document = {{"version", "1.0"},
                   {"normalizer",
                    {{"type", "BertNormalizer"},
                     {"clean_text", true},
                     {"handle_chinese_chars", settings.value("tokenize_chinese_chars", true)},
                     {"strip_accents", member(settings, "strip_accents")},
                     {"lowercase", settings.value("do_lower_case", true)}}},
                   {"pre_tokenizer", {{"type", "BertPreTokenizer"}}},
                   {"post_processor", framing},
                   {"decoder", {{"type", "WordPiece"}, {"prefix", "##"}, {"cleanup", true}}},
                   {"model",
                    {{"type", "WordPiece"},
                     {"unk_token", unknown[0]},
                     {"continuing_subword_prefix", "##"},
                     {"max_input_chars_per_word", 100},
                     {"vocab", vocabulary}}}};
  for (const auto& entry : added) document["added_tokens"].push_back(entry.second);
  return document;
}

}  // namespace

std::string tokenizer_json_of_vocabulary(const std::filesystem::path& file) try {
  if (std::filesystem::file_size(file) > kLargestVocabularyFile)
    refuse("it is over the limit of {} MiB", kLargestVocabularyFile >> 20);
  return bert_document(file).dump();
} catch (const std::exception& error) {
  refuse("{}: {}", file.string(), error.what());
}

}  // namespace tapeformer
