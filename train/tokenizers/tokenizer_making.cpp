// Writing a tokenizer.json for each tokenizer that is built or extended here.

#include <algorithm>
#include <unordered_set>

#include "core/check.h"
#include "train/io/json.h"
#include "train/io/text.h"
#include "train/tokenizers/splitter.h"
#include "train/tokenizers/tokenizer.h"
#include "train/tokenizers/vocabulary_json.h"

namespace tapeformer {
namespace {

Tokenizer build(const std::vector<std::string>& spellings, Json model, const Json& pre_tokenizer,
                const Json& decoder) {
  Json& vocabulary = model["vocab"] = Json::object();
  for (size_t id = 0; id < spellings.size(); ++id) vocabulary[spellings[id]] = id;
  const Json document = {{"version", "1.0"},
                         {"added_tokens", Json::array()},
                         {"normalizer", nullptr},
                         {"pre_tokenizer", pre_tokenizer},
                         {"post_processor", nullptr},
                         {"decoder", decoder},
                         {"model", model}};
  return {document.dump(), "the tokenizer"};
}

}  // namespace

Tokenizer Tokenizer::characters(const std::vector<std::string_view>& texts) {
  Alphabet alphabet;
  for (const std::string_view text : texts) alphabet.add(text);
  const std::string all = alphabet.text();
  std::vector<std::string> spellings;
  for (std::string_view rest = all; !rest.empty();)
    spellings.push_back(to_utf8(take_character(rest)));
  return build(spellings, {{"type", "BPE"}, {"merges", Json::array()}}, nullptr,
               {{"type", "Fuse"}});
}

Tokenizer Tokenizer::words(const std::function<void(const VisitText&)>& read) {
  constexpr size_t kMostWords = 1 << 20;
  const Splitter splitter(kWordPattern, Splitter::kDropGaps);
  std::unordered_set<std::string> seen;
  read([&](std::string_view text) {
    splitter.split(text, [&](std::string_view word) { seen.emplace(word); });
    if (seen.size() > kMostWords)
      refuse("the data has over {} different words, the limit of data.tokenizer: word. Use bpe",
             kMostWords);
  });
  if (seen.empty()) refuse("data.tokenizer is word, and the data has only white space");
  std::vector<std::string> spellings(seen.begin(), seen.end());
  std::ranges::sort(spellings, {}, [](std::string_view word) {
    const bool is_number = word.find_first_not_of("0123456789") == std::string_view::npos;
    return std::pair(is_number ? word.size() : SIZE_MAX, word);
  });
  return build(spellings, {{"type", "WordLevel"}, {"unk_token", "[UNK]"}},
               {{"type", "WhitespaceSplit"}}, nullptr);
}

Tokenizer Tokenizer::numbers(int64_t size) {
  std::vector<std::string> spellings(size);
  for (int64_t id = 0; id < size; ++id) spellings[id] = std::to_string(id);
  return build(spellings,
               {{"type", "WordPiece"},
                {"unk_token", "[UNK]"},
                {"continuing_subword_prefix", "##"},
                {"max_input_chars_per_word", 100}},
               {{"type", "BertPreTokenizer"}}, nullptr);
}

Tokenizer Tokenizer::bytes() { return bpe(train_bpe({}, 256)); }

Tokenizer Tokenizer::bpe(const BpeVocabulary& vocabulary) {
  std::vector<std::string> spellings;
  spellings.reserve(vocabulary.tokens.size());
  for (const std::string& token : vocabulary.tokens) spellings.push_back(to_byte_alphabet(token));
  Json merges = Json::array();
  for (const auto& [left, right] : vocabulary.merges) {
    merges.push_back(spellings[left] + " " + spellings[right]);
  }
  const bool splits_as_qwen2 = vocabulary.pattern == BpePattern::kQwen2 && !merges.empty();
  const Json byte_level = {{"type", "ByteLevel"},
                           {"add_prefix_space", false},
                           {"trim_offsets", false},
                           {"use_regex", !merges.empty() && !splits_as_qwen2}};
  const Json split = {{"type", "Split"},
                      {"pattern", {{"Regex", kQwen2Pattern}}},
                      {"behavior", "Isolated"},
                      {"invert", false}};
  const Json both = {{"type", "Sequence"}, {"pretokenizers", {split, byte_level}}};
  return build(spellings, {{"type", "BPE"}, {"merges", merges}},
               splits_as_qwen2 ? both : byte_level, byte_level);
}

Tokenizer Tokenizer::closed_with(int32_t end) const {
  if (!framed({}).empty()) return *this;
  const std::string& name = bytes_of(end);
  const auto part = [](const char* kind, const std::string& id) {
    return Json{{kind, {{"id", id}, {"type_id", 0}}}};
  };
  const Json close = part("SpecialToken", name);
  Json document = Json::parse(json());
  document["post_processor"] = {
      {"type", "TemplateProcessing"},
      {"single", {part("Sequence", "A"), close}},
      {"pair", {part("Sequence", "A"), close, part("Sequence", "B"), close}},
      {"special_tokens", {{name, {{"id", name}, {"ids", {end}}, {"tokens", {name}}}}}}};
  return Tokenizer(document.dump(), "the tokenizer")
      .with_roles(roles_, chat_template_)
      .with_default_prompt(default_prompt_);
}

Tokenizer Tokenizer::with_special_tokens(const std::vector<std::string>& names) const {
  if (std::ranges::all_of(names, [&](const auto& name) { return find_added(name).has_value(); })) {
    return *this;
  }
  Json document = Json::parse(json());
  size_t next = size();
  for (const std::string& name : names) {
    if (find_added(name)) continue;
    const std::optional<int32_t> known = id_in_vocabulary(document.at("model"), name);
    const size_t id = known ? static_cast<size_t>(*known) : next++;
    document["added_tokens"].push_back({{"id", id},
                                        {"content", name},
                                        {"special", true},
                                        {"single_word", false},
                                        {"lstrip", false},
                                        {"rstrip", false},
                                        {"normalized", false}});
  }
  return Tokenizer(document.dump(), "the tokenizer")
      .with_roles(roles_, chat_template_)
      .with_default_prompt(default_prompt_);
}

}  // namespace tapeformer
