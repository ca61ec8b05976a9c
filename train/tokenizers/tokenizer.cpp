// Encoding and decoding. tokenizer_json.cpp builds the tables.

#include "train/tokenizers/tokenizer.h"

#include <algorithm>

#include "core/check.h"
#include "train/io/text.h"

namespace tapeformer {
namespace {

class Encoder {
 public:
  explicit Encoder(const TokenizerTables& tables) : tables_(tables) {
    for (int byte = 0; byte < 256; ++byte) {
      const auto found = tables.ids.find(std::string(1, static_cast<char>(byte)));
      byte_ids_[byte] = found == tables.ids.end() ? kUnknown : found->second;
    }
    for (const int32_t id : tables.added) {
      added_by_first_byte_[static_cast<uint8_t>(tables.tokens[id][0])].push_back(id);
    }
  }

  // The longest added token at the earliest place wins.
  Ids run(std::string_view text) {
    constexpr size_t kMostWordsKept = 50'000;
    if (words_.size() > kMostWordsKept) words_.clear();
    ids_.clear();
    size_t done = 0;
    for (size_t i = 0; i < text.size() && !tables_.added.empty(); ++i) {
      int32_t best = kUnknown;
      for (const int32_t id : added_by_first_byte_[static_cast<uint8_t>(text[i])]) {
        const std::string& name = tables_.tokens[id];
        const bool longer = best == kUnknown || name.size() > tables_.tokens[best].size();
        if (longer && text.substr(i).starts_with(name)) best = id;
      }
      if (best == kUnknown) continue;
      std::string_view before = text.substr(done, i - done);
      if (std::ranges::count(tables_.strip_left, best) > 0)
        before = before.substr(0, before.find_last_not_of(kSpaces) + 1);
      add_plain(before);
      ids_.push_back(best);
      done = i + tables_.tokens[best].size();
      if (std::ranges::count(tables_.strip_right, best) > 0)
        done = std::min(text.size(), text.find_first_not_of(kSpaces, done));
      i = done - 1;
    }
    add_plain(text.substr(done));
    return std::move(ids_);
  }

 private:
  static constexpr int32_t kUnknown = -1;
  static constexpr std::string_view kSpaces = " \t\n\r";

  void add_plain(std::string_view text) {
    if (text.empty()) return;
    if (!tables_.normalizer.changes_text() && !tables_.add_prefix_space) return split(text, 0);
    const std::string space = tables_.add_prefix_space && text[0] != ' ' ? " " : "";
    split(space + tables_.normalizer(text), 0);
  }

  void split(std::string_view text, size_t level) {
    if (level == tables_.splitters.size()) return add_word(text);
    tables_.splitters[level].split(text, [&](std::string_view piece) { split(piece, level + 1); });
  }

  // The longest token that fits, again and again. The tokens that start a word begin with a space.
  void add_word_pieces(std::string_view word) {
    constexpr int64_t kLongestWord = 100;
    if (word.find_first_not_of(kSpaces) == std::string_view::npos) return;
    const size_t before = ids_.size();
    std::string rest = " " + std::string(word);
    size_t length = std::ranges::count_if(word, starts_character) > kLongestWord ? 0 : rest.size();
    while (length > 0) {
      const auto found = tables_.ids.find(rest.substr(0, length--));
      if (found == tables_.ids.end()) continue;
      ids_.push_back(found->second);
      length = rest.erase(0, found->first.size()).size();
    }
    if (rest.empty()) return;
    if (!tables_.unknown) refuse("'{}' is not in this model's vocabulary", word);
    ids_.resize(before);
    ids_.push_back(*tables_.unknown);
  }

  void add_word(std::string_view word) {
    if (tables_.kind == TokenizerTables::kWordPiece) return add_word_pieces(word);
    if (tables_.merges.pairs().empty()) return add_symbols(word, ids_);
    auto known = words_.find(std::string(word));
    if (known == words_.end()) known = words_.emplace(word, merged(word)).first;
    ids_.insert(ids_.end(), known->second.begin(), known->second.end());
  }

  Ids merged(std::string_view word) const {
    const auto whole =
        tables_.whole_words_first ? tables_.ids.find(std::string(word)) : tables_.ids.end();
    if (whole != tables_.ids.end()) return {whole->second};
    Ids ids;
    add_symbols(word, ids);
    tables_.merges.apply(ids);
    return ids;
  }

  void add_symbols(std::string_view word, Ids& ids) const {
    while (!word.empty()) {
      const auto byte = static_cast<uint8_t>(word[0]);
      if (byte_ids_[byte] != kUnknown) {
        ids.push_back(byte_ids_[byte]);
        word.remove_prefix(1);
        continue;
      }
      const char32_t character = take_character(word);
      const auto found = tables_.ids.find(to_utf8(character));
      if (found == tables_.ids.end()) {
        refuse(
            "the character '{}' (U+{:04X}) is not in this model's vocabulary. Leave it out, or "
            "start from a model with a byte or bpe tokenizer",
            character < ' ' ? "" : to_utf8(character), static_cast<uint32_t>(character));
      }
      ids.push_back(found->second);
    }
  }

  const TokenizerTables& tables_;
  std::array<int32_t, 256> byte_ids_{};
  std::array<Ids, 256> added_by_first_byte_;
  std::unordered_map<std::string, Ids> words_;
  Ids ids_;
};

}  // namespace

std::optional<int32_t> Tokenizer::find_added(std::string_view name) const {
  for (const int32_t id : tables_->added) {
    if (tables_->tokens[id] == name) return id;
  }
  return std::nullopt;
}

bool Tokenizer::is_special(int32_t id) const {
  return std::ranges::binary_search(tables_->special, id);
}

Tokenizer::Encode Tokenizer::encoder() const {
  return [tables = tables_, state = std::make_shared<Encoder>(*tables_)](std::string_view text) {
    return state->run(text);
  };
}

Ids Tokenizer::framed(const Ids& ids) const {
  Ids result = tables_->before;
  result.insert(result.end(), ids.begin(), ids.end());
  result.insert(result.end(), tables_->after.begin(), tables_->after.end());
  return result;
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::string bytes;
  for (const int32_t id : ids) bytes += bytes_of(id);
  return valid_utf8(bytes);
}

}  // namespace tapeformer
