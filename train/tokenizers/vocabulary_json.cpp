#include "train/tokenizers/vocabulary_json.h"

#include <algorithm>
#include <charconv>

namespace tapeformer {
namespace {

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

// SentencePiece writes a space as ▁, and a lone byte as <0x0A>.
std::string from_sentence_piece(std::string token) {
  if (uint8_t byte = 0; token.size() == 6 && token.starts_with("<0x") &&
                        std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5])
    return std::string(1, static_cast<char>(byte));
  constexpr std::string_view kSpace = "▁";
  for (size_t at = 0; (at = token.find(kSpace, at)) != std::string::npos;)
    token.replace(at, kSpace.size(), " ");
  return token;
}

// A foreign file's decoder tells whose way of spelling it shares, if any.
TokenizerTables::Kind spelling_of(const Json& document, TokenizerTables::Kind kind) {
  if (kind != TokenizerTables::kForeign) return kind;
  const std::string decoder = member(document, "decoder").dump();
  if (decoder.find("\"ByteLevel\"") != std::string::npos) return TokenizerTables::kBytes;
  return decoder.find("\"WordPiece\"") != std::string::npos ? TokenizerTables::kWordPiece : kind;
}

std::string text_of(const std::string& spelling, TokenizerTables::Kind kind) {
  if (kind == TokenizerTables::kBytes) return from_byte_alphabet(spelling);
  if (kind == TokenizerTables::kCharacters) return spelling;
  if (kind == TokenizerTables::kForeign) return from_sentence_piece(spelling);
  if (kind == TokenizerTables::kWords) return " " + spelling;
  return spelling.size() > 2 && spelling.starts_with("##") ? spelling.substr(2) : " " + spelling;
}

}  // namespace

std::string to_byte_alphabet(std::string_view bytes) {
  std::string letters;
  for (const char byte : bytes) letters += to_utf8(byte_alphabet()[static_cast<uint8_t>(byte)]);
  return letters;
}

int32_t checked_id(const Json& id, size_t tokens) {
  if (!id.is_number_unsigned() || id >= tokens) {
    refuse("the id {} is outside its {} tokens", id.dump(), tokens);
  }
  return id;
}

// A vocabulary maps tokens to ids. Unigram's is a list of [token, score], in order of id.
void read_vocabulary(const Json& document, TokenizerTables& tables) {
  const Json& vocabulary = document.at("model").at("vocab");
  const Json& added = member(document, "added_tokens");
  const TokenizerTables::Kind kind = spelling_of(document, tables.kind);
  const auto place = [&](const Json& number, const std::string& token) {
    const int32_t id = checked_id(number, vocabulary.size() + added.size());

    if (id >= std::ssize(tables.tokens)) tables.tokens.resize(id + 1);
    tables.tokens[id] = token;
    return id;
  };
  const auto add = [&](const std::string& spelling, const Json& number) {
    const std::string token = text_of(spelling, kind);
    const int32_t id = place(number, token);
    // No text reaches a token that is empty, as one of Whisper's is, or is spelt outside the byte
    // alphabet.
    if (!token.empty() && (kind != TokenizerTables::kBytes || to_byte_alphabet(token) == spelling))
      tables.ids[token] = id;
  };
  if (vocabulary.is_array()) {
    for (size_t id = 0; id < vocabulary.size(); ++id) add(vocabulary[id].at(0), id);
  } else {
    for (const auto& entry : vocabulary.items()) add(entry.key(), entry.value());
  }
  for (const Json& token : added) {
    const int32_t id = tables.added.emplace_back(place(token.at("id"), token.at("content")));
    if (tables.tokens[id].empty() && tables.kind != TokenizerTables::kForeign)
      refuse("the token {} is empty", id);
    const bool special = token.value("special", false);
    if (special) tables.special.push_back(id);
    if (token.value("lstrip", false)) tables.strip_left.push_back(id);
    if (token.value("rstrip", false)) tables.strip_right.push_back(id);
    if (token.value("normalized", !special)) tables.normalized.push_back(id);
  }
  std::ranges::sort(tables.special);
  if (tables.tokens.empty())
    refuse("its model, of type {}, has no tokens", member(document.at("model"), "type").dump());
}

std::optional<int32_t> id_in_vocabulary(const Json& model, const std::string& spelling) {
  const Json& vocabulary = model.at("vocab");
  if (const Json& id = member(vocabulary, spelling); !id.is_null()) return id.get<int32_t>();
  for (size_t id = vocabulary.is_array() ? vocabulary.size() : 0; id-- > 0;) {
    if (vocabulary[id].at(0).get_ref<const std::string&>() == spelling)
      return static_cast<int32_t>(id);
  }
  return std::nullopt;
}

bool renumber_added_tokens(Json& document) {
  if (!document.contains("added_tokens")) return false;
  const Json& model = document.at("model");
  std::map<std::string, int32_t> given;
  auto next = static_cast<int32_t>(model.at("vocab").size());
  bool changed = false;
  for (Json& token : document["added_tokens"]) {
    const std::string content = token.at("content");
    const int32_t id =
        given.emplace(content, id_in_vocabulary(model, content).value_or(next)).first->second;
    next = std::max(next, id + 1);
    changed |= token.at("id") != id;
    token["id"] = id;
  }
  return changed;
}

}  // namespace tapeformer
