// Encoding and decoding. tokenizer_json.cpp builds the tables.

#include "train/data/tokenizer.h"

#include <utf8proc.h>

#include <algorithm>

#include "core/check.h"
#include "train/data/text.h"

namespace tapeformer {
namespace {

std::string composed(std::string_view text) {
  uint8_t* result = nullptr;
  const auto length =
      utf8proc_map(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &result,
                   static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<uint8_t, void (*)(void*)> owner(result, std::free);
  if (length < 0) refuse("the text is not valid UTF-8");
  return {result, result + length};
}

// One call of `encode`.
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
    size_t done = 0;
    for (size_t i = 0; i < text.size(); ++i) {
      int32_t best = kUnknown;
      for (const int32_t id : added_by_first_byte_[static_cast<uint8_t>(text[i])]) {
        const std::string& name = tables_.tokens[id];
        const bool longer = best == kUnknown || name.size() > tables_.tokens[best].size();
        if (longer && text.substr(i).starts_with(name)) best = id;
      }
      if (best == kUnknown) continue;
      add_plain(text.substr(done, i - done));
      ids_.push_back(best);
      done = i + tables_.tokens[best].size();
      i = done - 1;
    }
    add_plain(text.substr(done));
    return std::move(ids_);
  }

 private:
  static constexpr int32_t kUnknown = -1;

  void add_plain(std::string_view text) {
    if (text.empty()) return;
    if (!tables_.compose && !tables_.add_prefix_space) return split(text, 0);
    const std::string space = tables_.add_prefix_space && text[0] != ' ' ? " " : "";
    split(space + (tables_.compose ? composed(text) : std::string(text)), 0);
  }

  void split(std::string_view text, size_t level) {
    if (level == tables_.splitters.size()) return add_word(text);
    tables_.splitters[level].split(text, [&](std::string_view piece) { split(piece, level + 1); });
  }

  void add_word(std::string_view word) {
    if (tables_.merges.pairs().empty()) return add_symbols(word, ids_);
    const auto [known, fresh] = words_.try_emplace(std::string(word));
    Ids& ids = known->second;
    if (fresh && tables_.whole_words_first && tables_.ids.contains(known->first)) {
      ids = {tables_.ids.at(known->first)};
    } else if (fresh) {
      add_symbols(word, ids);
      tables_.merges.apply(ids);
    }
    ids_.insert(ids_.end(), ids.begin(), ids.end());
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
            "train with data.tokenizer: byte or bpe",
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

Ids Tokenizer::encode(std::string_view text) const { return Encoder(*tables_).run(text); }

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
