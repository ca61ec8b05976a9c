// Reading tokenizer.json, and writing one for each tokenizer that is built here.

#include <algorithm>

#include "train/io/files.h"
#include "train/io/json.h"
#include "train/io/text.h"
#include "train/tokenizers/tokenizer.h"

namespace tapeformer {
namespace {

constexpr int64_t kLargestFile = 256 << 20;

// Printable bytes stand for themselves. The other 68 take U+0100 upward.
const std::array<char32_t, 256>& byte_alphabet() {
  static const auto alphabet = [] {
    std::array<char32_t, 256> letters{};
    char32_t spare = 0x100;
    for (char32_t byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
      letters[byte] = printable ? byte : spare++;
    }
    return letters;
  }();
  return alphabet;
}

std::string from_byte_alphabet(std::string_view token) {
  const auto& letters = byte_alphabet();
  std::string bytes;
  while (!token.empty()) {
    const char32_t letter = take_character(token);
    const auto* found = letter < 256 && letters[letter] == letter
                            ? letters.begin() + letter
                            : std::find(letters.begin(), letters.end(), letter);
    bytes += found == letters.end() ? to_utf8(letter)
                                    : std::string(1, static_cast<char>(found - letters.begin()));
  }
  return bytes;
}

[[noreturn]] void unsupported(const std::string& what) {
  refuse("{} is not supported. Byte-level BPE, as in GPT-2, and BERT's WordPiece are", what);
}

// The steps of a stage that is null, one step, or a Sequence of them.
std::vector<Json> steps_of(const Json& stage, const std::string& list) {
  if (stage.is_null()) return {};
  if (stage.at("type") == "Sequence") return stage.at(list);
  return {stage};
}

void read_normalizer(const Json& stage, TokenizerTables& tables) {
  for (const Json& step : steps_of(stage, "normalizers")) {
    Normalizer& normalizer = tables.normalizer;
    if (step.at("type") == "NFC") {
      normalizer.compose = true;
    } else if (step.at("type") == "BertNormalizer") {
      normalizer.clean = step.at("clean_text");
      normalizer.space_ideographs = step.at("handle_chinese_chars");
      normalizer.lower_case = step.at("lowercase");
      normalizer.strip_accents = member(step, "strip_accents").is_null()
                                     ? normalizer.lower_case
                                     : step.at("strip_accents") == true;
    } else {
      unsupported("the normalizer " + step.at("type").dump());
    }
  }
}

void read_pre_tokenizer(const Json& stage, TokenizerTables& tables) {
  tables.kind = TokenizerTables::kCharacters;
  for (const Json& step : steps_of(stage, "pretokenizers")) {
    const std::string type = step.at("type");
    // A split that removes all but its matches keeps everything, if the matches cover the text.
    const bool keeps_matches =
        member(step, "behavior") == (member(step, "invert") == true ? "Removed" : "Isolated");
    if (tables.kind == TokenizerTables::kBytes) unsupported("a pre-tokenizer after ByteLevel");
    if (type == "ByteLevel") {
      tables.kind = TokenizerTables::kBytes;
      tables.add_prefix_space = step.value("add_prefix_space", false);
      if (tables.add_prefix_space && !tables.patterns.empty()) {
        unsupported("add_prefix_space after another pre-tokenizer");
      }
      if (step.value("use_regex", true)) tables.patterns.emplace_back(kGpt2Pattern);
    } else if (type == "BertPreTokenizer") {
      tables.kind = TokenizerTables::kWordPiece;
      tables.patterns.emplace_back(R"(\s+|[\p{P}!-/:-@\[-`{-~])");
    } else if (type == "Digits") {
      tables.patterns.emplace_back(step.value("individual_digits", false) ? "\\p{N}" : "\\p{N}+");
    } else if (type == "Split" && keeps_matches && step.at("pattern").contains("Regex")) {
      tables.patterns.push_back(step.at("pattern").at("Regex"));
    } else {
      unsupported("the pre-tokenizer " + type);
    }
  }
  if (tables.patterns.size() > 16) unsupported("a chain of more than 16 pre-tokenizers");
  for (const std::string& pattern : tables.patterns) tables.splitters.emplace_back(pattern);
}

std::string text_of(const std::string& spelling, TokenizerTables::Kind kind) {
  if (kind == TokenizerTables::kBytes) return from_byte_alphabet(spelling);
  if (kind == TokenizerTables::kCharacters) return spelling;
  return spelling.size() > 2 && spelling.starts_with("##") ? spelling.substr(2) : " " + spelling;
}

int32_t checked_id(const Json& id, size_t tokens) {
  if (!id.is_number_unsigned() || id >= tokens) {
    refuse("the id {} is outside its {} tokens", id.dump(), tokens);
  }
  return id;
}

void read_vocabulary(const Json& document, TokenizerTables& tables) {
  const Json& vocabulary = document.at("model").at("vocab");
  const Json& added = member(document, "added_tokens");
  const auto place = [&](const Json& number, const std::string& token) {
    const int32_t id = checked_id(number, vocabulary.size() + added.size());
    if (token.empty()) refuse("the token {} is empty", id);
    if (id >= std::ssize(tables.tokens)) tables.tokens.resize(id + 1);
    tables.tokens[id] = token;
    return id;
  };
  for (const auto& entry : vocabulary.items()) {
    const std::string token = text_of(entry.key(), tables.kind);
    tables.ids[token] = place(entry.value(), token);
  }
  for (const Json& token : added) {
    tables.added.push_back(place(token.at("id"), token.at("content")));
    if (token.value("single_word", false)) unsupported("an added token with single_word");
    if (token.value("lstrip", false)) tables.strip_left.push_back(tables.added.back());
    if (token.value("rstrip", false)) tables.strip_right.push_back(tables.added.back());
    if (token.value("special", false)) tables.special.push_back(tables.added.back());
  }
  std::ranges::sort(tables.special);
  if (tables.tokens.empty()) refuse("it has no tokens");
}

void read_merges(const Json& model, TokenizerTables& tables) {
  for (const char* key :
       {"continuing_subword_prefix", "end_of_word_suffix", "dropout", "byte_fallback"}) {
    const Json& value = member(model, key);
    const bool empty = value.is_string() && value.get<std::string>().empty();
    if (!value.is_null() && value != false && !empty)
      unsupported(fmt::format("a BPE with {}", key));
  }
  tables.whole_words_first = model.value("ignore_merges", false);
  const Json& vocabulary = model.at("vocab");
  const auto id_of = [&](const std::string& token) -> int32_t {
    if (!vocabulary.contains(token)) refuse("a merge needs the token '{}', which it lacks", token);
    return vocabulary.at(token);
  };
  for (const Json& merge : model.at("merges")) {
    const std::string line = merge.is_string() ? merge.get<std::string>() : "";
    const size_t space = line.find(' ');
    const std::string left =
        merge.is_string() ? line.substr(0, space) : merge.at(0).get<std::string>();
    const std::string right =
        merge.is_string() ? line.substr(space + 1) : merge.at(1).get<std::string>();
    tables.merges.add(id_of(left), id_of(right), id_of(left + right));
  }
}

void read_post_processor(const Json& stage, TokenizerTables& tables) {
  for (const Json& step : steps_of(stage, "processors")) {
    if (step.contains("cls")) {
      tables.before = {checked_id(step.at("cls").at(1), tables.tokens.size())};
      tables.after = {checked_id(step.at("sep").at(1), tables.tokens.size())};
    }
    Ids* side = &tables.before;
    for (const Json& part : member(step, "single")) {
      if (part.contains("Sequence")) {
        side = &tables.after;
        continue;
      }
      const std::string name = part.at("SpecialToken").at("id");
      for (const Json& id : step.at("special_tokens").at(name).at("ids")) {
        side->push_back(checked_id(id, tables.tokens.size()));
      }
    }
  }
}

TokenizerTables read_tables(const Json& document) {
  TokenizerTables tables;
  const Json& model = document.at("model");
  // Older files leave out the type. A list of scored tokens is SentencePiece's.
  const char* likely = member(model, "vocab").is_array() ? "Unigram" : "WordPiece";
  const std::string type = model.value("type", model.contains("merges") ? "BPE" : likely);
  if (type != "BPE" && type != "WordPiece") unsupported("the model " + type);
  read_normalizer(member(document, "normalizer"), tables);
  read_pre_tokenizer(member(document, "pre_tokenizer"), tables);
  read_vocabulary(document, tables);
  if ((type == "WordPiece") != (tables.kind == TokenizerTables::kWordPiece))
    unsupported(type + " with this pre-tokenizer");
  if (type == "BPE") {
    read_merges(model, tables);
  } else if (model.value("continuing_subword_prefix", "##") == "##") {
    const Json& unknown = member(model.at("vocab"), model.at("unk_token").get<std::string>());
    if (!unknown.is_null()) tables.unknown = unknown.get<int32_t>();
  } else {
    unsupported("WordPiece with a prefix other than ##");
  }
  read_post_processor(member(document, "post_processor"), tables);
  return tables;
}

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

std::string to_byte_alphabet(std::string_view bytes) {
  std::string letters;
  for (const char byte : bytes) letters += to_utf8(byte_alphabet()[static_cast<uint8_t>(byte)]);
  return letters;
}

Tokenizer::Tokenizer(std::string json, const std::string& name)
    : json_(std::make_shared<std::string>(std::move(json))) {
  const Json document = parse_json(*json_, name);
  try {
    tables_ = std::make_shared<TokenizerTables>(read_tables(document));
  } catch (const Json::exception& error) {
    refuse("{}: this is not a tokenizer.json: {}", name, error.what());
  } catch (const InputError& error) {
    refuse("{}: {}", name, error.what());
  }
}

Tokenizer Tokenizer::from_file(const std::filesystem::path& path) {
  const auto file = std::filesystem::is_directory(path) ? path / "tokenizer.json" : path;
  return {read_file(file, kLargestFile), file.string()};
}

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
  for (const std::string& token : vocabulary.tokens) spellings.push_back(to_byte_alphabet(token));
  Json merges = Json::array();
  for (const auto& [left, right] : vocabulary.merges) {
    merges.push_back(spellings[left] + " " + spellings[right]);
  }
  const Json byte_level = {{"type", "ByteLevel"},
                           {"add_prefix_space", false},
                           {"trim_offsets", false},
                           {"use_regex", !merges.empty()}};
  return build(spellings, {{"type", "BPE"}, {"merges", merges}}, byte_level, byte_level);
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
  return Tokenizer(document.dump(), "the tokenizer").with_roles(roles_);
}

Tokenizer Tokenizer::with_special_tokens(const std::vector<std::string>& names) const {
  if (std::ranges::all_of(names, [&](const auto& name) { return find_added(name).has_value(); })) {
    return *this;
  }
  Json document = Json::parse(json());
  size_t id = size();
  for (const std::string& name : names) {
    if (find_added(name)) continue;
    document["added_tokens"].push_back({{"id", id++},
                                        {"content", name},
                                        {"special", true},
                                        {"single_word", false},
                                        {"lstrip", false},
                                        {"rstrip", false},
                                        {"normalized", false}});
  }
  return Tokenizer(document.dump(), "the tokenizer").with_roles(roles_);
}

}  // namespace tapeformer
