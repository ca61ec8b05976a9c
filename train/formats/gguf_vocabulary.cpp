#include "train/formats/gguf_vocabulary.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "train/data/batch.h"
#include "train/formats/exported_tokenizer.h"
#include "train/io/progress.h"
#include "train/tokenizers/special_tokens.h"

namespace tapeformer {
namespace {

std::string tokenizer_key(const std::string& name) { return "tokenizer.ggml." + name; }

// The list of tokens. llama.cpp aborts if two are spelt alike.
class GgufTokens {
 public:
  enum Type : int32_t { kNormal = 1, kControl = 3, kUserDefined = 4, kUnused = 5 };

  // Of two with one spelling, it stays with the later if that `is_preferred`.
  int32_t add(const std::string& spelling, Type type, bool is_preferred = false) {
    const auto id = static_cast<int32_t>(spellings_.size());
    spellings_.push_back(spelling);
    types_.push_back(type);
    if (const auto [other, is_new] = ids_.emplace(spelling, id); !is_new || spelling.empty()) {
      const int32_t unused =
          is_preferred && !spelling.empty() ? std::exchange(other->second, id) : id;
      spellings_[unused] = fmt::format("[unused token {}]", unused);
      types_[unused] = kUnused;
    }
    return id;
  }
  int32_t find_or_add(const std::string& spelling) {
    const auto found = ids_.find(spelling);
    return found != ids_.end() ? found->second : add(spelling, kNormal);
  }
  // Those of a tokenizer. Added tokens are matched in the text as it is, so they are not respelt.
  void add_all(const Tokenizer& tokenizer, std::string (*spell)(std::string_view)) {
    const std::set added(tokenizer.tables().added.begin(), tokenizer.tables().added.end());
    for (int32_t id = 0; id < tokenizer.size(); ++id) {
      const std::string& bytes = tokenizer.bytes_of(id);
      if (added.contains(id)) {
        add(bytes, tokenizer.is_special(id) ? kControl : kUserDefined, true);
      } else {
        add(spell(bytes), kNormal);
      }
    }
  }

  int64_t describe(GgufKeys& keys) const {
    keys.texts(tokenizer_key("tokens"), spellings_);
    keys.integers(tokenizer_key("token_type"), types_);
    return std::ssize(spellings_);
  }

 private:
  std::vector<std::string> spellings_;
  std::vector<int32_t> types_;
  std::unordered_map<std::string, int32_t> ids_;
};

// Left to themselves, the readers would end a text at some ordinary token. No UTF-8 text holds the
// byte 0xFF, so that is the end of a model which has no other.
int32_t end_that_never_comes(GgufTokens& tokens) {
  return tokens.find_or_add(to_byte_alphabet("\xFF"));
}

void describe_frame(GgufKeys& keys, int32_t start, bool adds_start, int32_t end, bool adds_end) {
  keys.count(tokenizer_key("bos_token_id"), start);
  keys.count(tokenizer_key("eos_token_id"), end);
  keys.flag(tokenizer_key("add_bos_token"), adds_start);
  keys.flag(tokenizer_key("add_eos_token"), adds_end);
}

void describe_merges(GgufKeys& keys, const char* splitting,
                     const std::vector<std::string>& merges) {
  keys.text(tokenizer_key("model"), "gpt2");
  keys.text(tokenizer_key("pre"), splitting);
  keys.texts(tokenizer_key("merges"), merges);
}

// A vocabulary of characters is written as a BPE, which is the one kind that every reader has. Its
// merges build each character byte by byte, and Ollama needs a token for each step on the way.
std::vector<std::string> merges_of_characters(const Tokenizer& tokenizer, GgufTokens& tokens) {
  std::set<std::string> starts;
  for (const auto& [character, id] : tokenizer.tables().ids) {
    std::string_view rest = character;
    take_character(rest);
    for (size_t size = 2; rest.empty() && size <= character.size(); ++size)
      starts.insert(character.substr(0, size));
  }
  std::vector<std::string> merges;
  for (const std::string_view start : starts) {
    tokens.find_or_add(to_byte_alphabet(start));
    merges.push_back(to_byte_alphabet(start.substr(0, start.size() - 1)) + " " +
                     to_byte_alphabet(start.substr(start.size() - 1)));
  }
  return merges;
}

void describe_as_bpe(GgufKeys& keys, GgufTokens& tokens, const Tokenizer& tokenizer) {
  const TokenizerTables& tables = tokenizer.tables();
  tokens.add_all(tokenizer, to_byte_alphabet);
  std::vector<std::string> merges;
  for (const auto& [left, right] : tables.merges.pairs()) {
    merges.push_back(to_byte_alphabet(tokenizer.bytes_of(left)) + " " +
                     to_byte_alphabet(tokenizer.bytes_of(right)));
  }
  if (tables.kind == TokenizerTables::kCharacters) {
    merges = merges_of_characters(tokenizer, tokens);
    note("llama.cpp and Ollama will pass over a character that this model never saw");
  }
  // Under the name gpt-2, llama.cpp would also drop the spaces before punctuation as it decodes.
  describe_merges(keys, has_no_merges(tables) ? "qwen2" : splitting_name(tables), merges);
  if (tables.normalizer.changes_text())
    note("llama.cpp expects text in Unicode's usual form, NFC, and does not convert it as we do");

  const SpecialTokens special(tokenizer);
  int32_t end = tables.after.empty() ? special.end : tables.after[0];
  if (end == SpecialTokens::kAbsent) end = end_that_never_comes(tokens);
  const auto declared = tokenizer.roles().find("bos");
  int32_t start = end;
  if (declared != tokenizer.roles().end() && !declared->second.empty()) start = declared->second[0];
  if (!tables.before.empty()) start = tables.before[0];
  describe_frame(keys, start, !tables.before.empty(), end, !tables.after.empty());
  if (special.pad != SpecialTokens::kAbsent)
    keys.count(tokenizer_key("padding_token_id"), special.pad);
  Ids more_ends = special.ends;
  std::erase(more_ends, end);
  for (size_t i = 0; i < more_ends.size(); ++i)
    keys.count(tokenizer_key(i == 0 ? "eot_token_id" : "eom_token_id"), more_ends[i]);
  if (!more_ends.empty()) keys.integers(tokenizer_key("eos_token_ids"), more_ends);  // for Ollama
}

// GGUF marks the pieces that start a word, where BERT's files mark the others with ##.
std::string spelt_as_word_piece(std::string_view bytes) {
  return bytes.starts_with(' ') ? "▁" + std::string(bytes.substr(1)) : std::string(bytes);
}

void describe_as_word_pieces(GgufKeys& keys, GgufTokens& tokens, const Tokenizer& tokenizer) {
  const TokenizerTables& tables = tokenizer.tables();
  const SpecialTokens special(tokenizer);
  tokens.add_all(tokenizer, spelt_as_word_piece);
  keys.text(tokenizer_key("model"), "bert");
  describe_frame(keys, tables.before[0], true, tables.after[0], true);
  // Each would default to its id in the first BERT. The first key is misspelt in the format itself.
  for (const auto& [role, id] : {std::pair("seperator", tables.after[0]),
                                 {"unknown", *tables.unknown},
                                 {"padding", special.pad},
                                 {"mask", special.mask}}) {
    keys.count(tokenizer_key(role + std::string("_token_id")),
               id != SpecialTokens::kAbsent ? id : *tables.unknown);
  }
}

// With no vocabulary at all, llama.cpp's programs would abort on any prompt.
void describe_as_ids(GgufKeys& keys, GgufTokens& tokens, int64_t count) {
  for (int64_t id = 0; id < count; ++id)
    tokens.add(fmt::format("<{}>", id), GgufTokens::kUserDefined);
  describe_merges(keys, "qwen2", {});
  const int32_t end = end_that_never_comes(tokens);
  describe_frame(keys, end, false, end, false);
  note("this model has no tokenizer, so in llama.cpp its tokens are spelt as their ids: <0><1><2>");
}

void add_word_piece_obstacles(std::vector<std::string>& obstacles, const TokenizerTables& tables) {
  const Normalizer& normalizer = tables.normalizer;
  if (!normalizer.lower_case || !normalizer.strip_accents)
    obstacles.emplace_back("its tokenizer keeps capitals or accents, which llama.cpp would drop");
  if (!normalizer.clean || !normalizer.space_ideographs || tables.patterns.size() != 1 ||
      tables.before.size() != 1 || tables.after.size() != 1 || !tables.unknown)
    obstacles.emplace_back("data.tokenizer splits or frames text in a way that llama.cpp does not");
}

void add_bpe_obstacles(std::vector<std::string>& obstacles, const TokenizerTables& tables) {
  if ((!has_no_merges(tables) && splitting_name(tables) == nullptr) || tables.before.size() > 1 ||
      tables.after.size() > 1)
    obstacles.emplace_back("data.tokenizer splits or frames text in a way that llama.cpp does not");
  if (tables.normalizer.is_berts())
    obstacles.emplace_back("its tokenizer has a BertNormalizer, which llama.cpp would not apply");
}

}  // namespace

bool has_no_merges(const TokenizerTables& tables) {
  return tables.merges.pairs().empty() && !tables.add_prefix_space &&
         (tables.kind == TokenizerTables::kCharacters || tables.kind == TokenizerTables::kBytes);
}

std::vector<std::string> gguf_vocabulary_obstacles(const Tokenizer& tokenizer,
                                                   const ModelConfig& model) {
  const TokenizerTables& tables = tokenizer.tables();
  if (tokenizer.is_foreign())
    return {
        fmt::format("its tokenizer has {}, which we cannot write as GGUF", tables.foreign_part)};
  std::vector<std::string> obstacles;
  if (tables.kind == TokenizerTables::kWordPiece && model.family == Family::kEncoder) {
    add_word_piece_obstacles(obstacles, tables);
  } else {
    add_bpe_obstacles(obstacles, tables);
  }
  if (model.is_embedder() && !tokenizer.default_prompt().empty())
    obstacles.emplace_back("it puts a prompt before each text, which llama.cpp would leave out");
  const SpecialTokens special(tokenizer);
  // Neither a decoder nor an embedder is given the mask token.
  for (const int32_t id : joined({tables.strip_left, tables.strip_right})) {
    if (id == special.mask) continue;
    obstacles.push_back(fmt::format(
        "its token {} swallows the spaces beside it (lstrip or rstrip), which llama.cpp would keep",
        tokenizer.bytes_of(id)));
    break;
  }
  const Ids all_ends = joined({special.ends, tables.after});
  if (const std::set ends(all_ends.begin(), all_ends.end()); ends.size() > 3)
    obstacles.push_back(fmt::format("it has {} end tokens, where GGUF holds three", ends.size()));
  return obstacles;
}

int64_t describe_gguf_vocabulary(GgufKeys& keys, const StoredModel& source) {
  GgufTokens tokens;
  if (!source.tokenizer && source.metadata.files.contains("tokenizer.json")) {
    refuse("gguf cannot hold this model's tokenizer: {}. Export it as hf or onnx",
           source.why_no_tokenizer);
  }
  if (!source.tokenizer) {
    describe_as_ids(keys, tokens, *source.config.model.vocab_size);
  } else if (source.tokenizer->tables().kind == TokenizerTables::kWordPiece) {
    describe_as_word_pieces(keys, tokens, *source.tokenizer);
  } else {
    describe_as_bpe(keys, tokens, *source.tokenizer);
  }
  return tokens.describe(keys);
}

}  // namespace tapeformer
