// Reading tokenizer.json.

#include <algorithm>

#include "train/config/config_value.h"
#include "train/io/files.h"
#include "train/io/json.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/tokenizers/bert_vocabulary.h"
#include "train/tokenizers/tokenizer.h"
#include "train/tokenizers/unicode_tables.h"
#include "train/tokenizers/vocabulary_json.h"

namespace tapeformer {
namespace {

constexpr int64_t kLargestFile = 256 << 20;

// Thrown at the first part of a file that our encoder does not have.
struct ForeignPart : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] void unsupported(const std::string& what) { throw ForeignPart(what); }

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
      if (normalizer.is_berts()) tables.foreign_part = "a second BertNormalizer";
      normalizer.compose_first |= std::exchange(normalizer.compose, false);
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

std::string class_members(std::span<const unicode_tables::Run> runs) {
  std::string members;
  for (const auto& [first, last] : runs)
    members += fmt::format(R"(\x{{{:X}}}-\x{{{:X}}})", uint32_t{first}, uint32_t{last});
  return members;
}

// `name` is how tables.patterns lists it, for the formats that know patterns by their text.
void add_splitter(TokenizerTables& tables, std::string_view name, std::string_view pattern,
                  Splitter::Gaps gaps = Splitter::kKeepGaps) {
  if (tables.patterns.size() == 16) unsupported("a chain of more than 16 pre-tokenizers");
  tables.patterns.emplace_back(name);
  try {
    tables.splitters.emplace_back(pattern, gaps);
  } catch (const InputError&) {
    unsupported(fmt::format("the pattern '{}'", name));
  }
}

void read_pre_tokenizer(const Json& stage, TokenizerTables& tables) {
  tables.kind = TokenizerTables::kCharacters;
  for (const Json& step : steps_of(stage, "pretokenizers")) {
    const std::string type = step.at("type");
    // An inverted split that removes keeps only its matches.
    const bool drops_gaps = member(step, "invert") == true && member(step, "behavior") == "Removed";
    const bool keeps_matches = drops_gaps || member(step, "behavior") == "Isolated";
    if (tables.kind == TokenizerTables::kBytes) unsupported("a pre-tokenizer after ByteLevel");
    if (type == "ByteLevel") {
      tables.kind = TokenizerTables::kBytes;
      tables.add_prefix_space = step.value("add_prefix_space", false);
      if (tables.add_prefix_space && !tables.patterns.empty()) {
        unsupported("add_prefix_space after another pre-tokenizer");
      }
      if (step.value("use_regex", true)) add_splitter(tables, kGpt2Pattern, kGpt2Pattern);
    } else if (type == "BertPreTokenizer") {
      tables.kind = TokenizerTables::kWordPiece;
      const std::string marks = class_members(unicode_tables::kPunctuation);
      const std::string pattern = fmt::format(R"([^\s{0}]+|[{0}])", marks);
      add_splitter(tables, pattern, pattern, Splitter::kDropGaps);
    } else if (type == "WhitespaceSplit") {
      tables.kind = TokenizerTables::kWords;
      add_splitter(tables, kWordPattern, kWordPattern, Splitter::kDropGaps);
    } else if (type == "Digits") {
      const std::string repeat = step.value("individual_digits", false) ? "" : "+";
      add_splitter(
          tables, "\\p{N}" + repeat,
          fmt::format("[\\p{{N}}{}]{}", class_members(unicode_tables::kFurtherDigits), repeat));
    } else if (type == "Split" && keeps_matches && step.at("pattern").contains("Regex")) {
      const std::string pattern = step.at("pattern").at("Regex");
      add_splitter(tables, pattern, pattern,
                   drops_gaps ? Splitter::kDropGaps : Splitter::kKeepGaps);
      if (!Splitter::is_portable(pattern)) tables.foreign_part = "the pattern '" + pattern + "'";
    } else {
      unsupported("the pre-tokenizer " + type);
    }
  }
}

// Ours joins the tokens' bytes, which is all that these decoders do.
void read_decoder(const Json& stage, TokenizerTables& tables) {
  const char* own = std::array{"Fuse", "ByteLevel", "WordPiece", "none"}.at(tables.kind);
  for (const Json& step : steps_of(stage, "decoders")) {
    if (step.at("type") != own) tables.foreign_part = "the decoder " + step.at("type").dump();
  }
}

void read_merges(const Json& model, TokenizerTables& tables) {
  for (const char* key :
       {"continuing_subword_prefix", "end_of_word_suffix", "dropout", "byte_fallback"}) {
    const Json& value = member(model, key);
    const bool empty = value.is_string() && value.get<std::string>().empty();
    if (!value.is_null() && value != false && !empty)
      unsupported(fmt::format("{} in its BPE", key));
  }
  tables.fuses_unknown = member(model, "fuse_unk") == true;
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

// The ids and types of a template such as "[CLS] $A [SEP]".
FramedPair read_template(const Json& step, const char* name, size_t tokens) {
  FramedPair form;
  for (const Json& part : step.at(name)) {
    const bool is_text = part.contains("Sequence");
    const Json& piece = part.at(is_text ? "Sequence" : "SpecialToken");
    const std::string id = piece.at("id");
    if (is_text) {
      form.ids.push_back(id == "A" ? TokenizerTables::kFirstText : TokenizerTables::kSecondText);
    } else {
      for (const Json& token : step.at("special_tokens").at(id).at("ids"))
        form.ids.push_back(checked_id(token, tokens));
    }
    form.types.resize(form.ids.size(), piece.value("type_id", 0));
  }
  return form;
}

void read_post_processor(const Json& stage, TokenizerTables& tables) {
  constexpr int32_t kFirst = TokenizerTables::kFirstText, kSecond = TokenizerTables::kSecondText;
  const size_t tokens = tables.tokens.size();
  for (const Json& step : steps_of(stage, "processors")) {
    if (!step.contains("cls") && !step.contains("single")) continue;
    if (!tables.before.empty() || !tables.after.empty())
      refuse("its post_processor frames a text twice. Merge those steps into one template");
    if (step.contains("cls")) {
      const int32_t cls = checked_id(step.at("cls").at(1), tokens);
      const int32_t sep = checked_id(step.at("sep").at(1), tokens);
      tables.before = {cls};
      tables.after = {sep};
      tables.pair = step.at("type") == "RobertaProcessing"
                        ? FramedPair{{cls, kFirst, sep, sep, kSecond, sep}, Ids(6, 0)}
                        : FramedPair{{cls, kFirst, sep, kSecond, sep}, {0, 0, 0, 1, 1}};
      continue;
    }
    const Ids single = read_template(step, "single", tokens).ids;
    const auto text = std::ranges::find(single, kFirst);
    if (text == single.end() ||
        std::ranges::count_if(single, [](int32_t id) { return id < 0; }) > 1)
      refuse("the template of its post_processor must have the text once");
    tables.before.assign(single.begin(), text);
    tables.after.assign(text + 1, single.end());
    if (step.contains("pair")) tables.pair = read_template(step, "pair", tokens);
  }
}

// Where our encoder would only come close, this sets foreign_part and reads on.
TokenizerTables read_own_tables(const Json& document) {
  TokenizerTables tables;
  const Json& model = document.at("model");
  // Older files leave out the type. A list of scored tokens is SentencePiece's.
  const char* likely = member(model, "vocab").is_array() ? "Unigram" : "WordPiece";
  const std::string type = model.value("type", model.contains("merges") ? "BPE" : likely);
  if (type != "BPE" && type != "WordPiece" && type != "WordLevel") unsupported("the model " + type);
  read_normalizer(member(document, "normalizer"), tables);
  read_pre_tokenizer(member(document, "pre_tokenizer"), tables);
  read_decoder(member(document, "decoder"), tables);
  if ((type == "WordPiece") != (tables.kind == TokenizerTables::kWordPiece) ||
      (type == "WordLevel") != (tables.kind == TokenizerTables::kWords))
    unsupported(type + " after this pre-tokenizer");
  for (const Json& token : member(document, "added_tokens")) {
    if (token.value("single_word", false)) unsupported("single_word on an added token");
  }
  read_vocabulary(document, tables);
  if (type == "BPE") {
    read_merges(model, tables);
  } else if (model.value("continuing_subword_prefix", "##") == "##") {
    tables.longest_word = model.value("max_input_chars_per_word", tables.longest_word);
  } else {
    unsupported("a WordPiece prefix other than ##");
  }
  if (const Json& name = member(model, "unk_token"); name.is_string())
    tables.unknown = id_in_vocabulary(model, name);
  return tables;
}

TokenizerTables read_tables(const Json& document, bool format_1_tokens) {
  TokenizerTables tables;
  try {
    tables = read_own_tables(document);
  } catch (const ForeignPart& part) {
    tables.foreign_part = part.what();
    format_1_tokens = false;
  }
  if (!tables.foreign_part.empty() && format_1_tokens) {
    note(fmt::format("warning: with {}, this checkpoint's tokenizer may differ from Hugging Face's",
                     tables.foreign_part));
  } else if (!tables.foreign_part.empty()) {
    const std::string part = tables.foreign_part;
    tables = TokenizerTables();
    tables.kind = TokenizerTables::kForeign;
    tables.foreign_part = part;
    read_vocabulary(document, tables);
  }
  read_post_processor(member(document, "post_processor"), tables);
  tables.crops_start = member(member(document, "truncation"), "direction") == "Left";
  return tables;
}

}  // namespace

Tokenizer::Tokenizer(std::string json, const std::string& name, bool format_1_tokens)
    : json_(std::make_shared<std::string>(std::move(json))) {
  const Json document = parse_json(*json_, name);
  try {
    tables_ = std::make_shared<TokenizerTables>(read_tables(document, format_1_tokens));
  } catch (const Json::exception& error) {
    refuse("{}: this is not a tokenizer.json: {}", name, error.what());
  } catch (const InputError& error) {
    refuse("{}: {}", name, error.what());
  }
}

Tokenizer Tokenizer::adopt(std::string json, const std::string& name) {
  Tokenizer tokenizer(std::move(json), name);
  Json document = Json::parse(tokenizer.json());
  if (renumber_added_tokens(document)) tokenizer = Tokenizer(document.dump(), name);
  try {
    if (tokenizer.is_foreign()) tokenizer.library();
  } catch (const InputError& error) {
    refuse("{}: {}", name, error.what());
  }
  return tokenizer;
}

Tokenizer Tokenizer::from_file(const std::filesystem::path& path) {
  if (path.native().starts_with(kHubPrefix)) {
    refuse("{}: only a whole model is downloaded, as in init_from. Give a tokenizer.json's path",
           path.string());
  }
  const auto file = std::filesystem::is_directory(path) ? tokenizer_file_in(path) : path;
  return adopt(file.filename() == "vocab.txt" ? tokenizer_json_of_vocabulary(file)
                                              : read_file(file, kLargestFile),
               file.string());
}

std::filesystem::path tokenizer_file_in(const std::filesystem::path& folder) {
  const bool is_old = !exists(folder / "tokenizer.json") && exists(folder / "vocab.txt");
  return folder / (is_old ? "vocab.txt" : "tokenizer.json");
}

}  // namespace tapeformer
