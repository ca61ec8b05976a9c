// Encoding and decoding. tokenizer_json.cpp builds the tables.

#include "train/tokenizers/tokenizer.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "train/io/libraries.h"
#include "train/io/text.h"
#include "train/tokenizers/added_tokens.h"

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
      const auto is_in = [id](const Ids& ids) { return std::ranges::count(ids, id) > 0; };
      const bool normalized = is_in(tables.normalized);
      const std::string text =
          normalized ? tables.normalizer(tables.tokens[id]) : tables.tokens[id];
      (normalized ? added_after_ : added_before_)
          .add({text, id, is_in(tables.strip_left), is_in(tables.strip_right)});
    }
  }

  // Added tokens are found in two passes: some before the normalizer, and the others after it.
  Ids run(std::string_view text) {
    constexpr size_t kMostWordsKept = 50'000;
    if (words_.size() > kMostWordsKept) words_.clear();
    ids_.clear();
    const auto add_id = [&](int32_t id) { ids_.push_back(id); };
    const auto add_normalized = [&](std::string_view part) {
      added_after_.split(
          part, [&](std::string_view plain) { add_plain(plain); }, add_id);
    };
    const auto add_raw = [&](std::string_view part) {
      if (!tables_.normalizer.changes_text()) return add_normalized(part);
      add_normalized(tables_.normalizer(part));
    };
    added_before_.split(text, add_raw, add_id);
    return std::move(ids_);
  }

 private:
  static constexpr int32_t kUnknown = -1;

  void add_plain(std::string_view text) {
    if (tables_.add_prefix_space && text[0] != ' ') return split(" " + std::string(text), 0);
    split(text, 0);
  }

  void split(std::string_view text, size_t level) {
    if (level == tables_.splitters.size()) return add_word(text);
    tables_.splitters[level].split(text, [&](std::string_view piece) { split(piece, level + 1); });
  }

  // The longest token that fits, again and again. The tokens that start a word begin with a space.
  void add_word_pieces(std::string_view word) {
    const size_t before = ids_.size();
    std::string rest = " " + std::string(word);
    size_t length =
        std::ranges::count_if(word, starts_character) > tables_.longest_word ? 0 : rest.size();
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

  void add_whole_word(std::string_view word) {
    const auto found = tables_.ids.find(" " + std::string(word));
    if (found == tables_.ids.end() && !tables_.unknown)
      refuse("'{}' is not in this model's vocabulary", word);
    ids_.push_back(found != tables_.ids.end() ? found->second : *tables_.unknown);
  }

  void add_word(std::string_view word) {
    if (tables_.kind == TokenizerTables::kWords) return add_whole_word(word);
    if (tables_.kind == TokenizerTables::kWordPiece) return add_word_pieces(word);
    if (tables_.merges.pairs().empty() && !tables_.whole_words_first)
      return add_symbols(word, ids_);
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

  // A byte that the vocabulary lacks is dropped, as in Hugging Face. A `char` model lacks most
  // characters, so there that would hide a mistake.
  void add_symbols(std::string_view word, Ids& ids) const {
    for (bool after_unknown = false; !word.empty();) {
      int32_t id = byte_ids_[static_cast<uint8_t>(word[0])];
      if (id != kUnknown || tables_.kind == TokenizerTables::kBytes) {
        word.remove_prefix(1);
      } else {
        id = id_of_character(take_character(word));
      }
      if (id != kUnknown) {
        ids.push_back(id);
      } else if (tables_.unknown && !(after_unknown && tables_.fuses_unknown)) {
        ids.push_back(*tables_.unknown);
      }
      after_unknown = id == kUnknown;
    }
  }

  int32_t id_of_character(char32_t character) const {
    const auto found = tables_.ids.find(to_utf8(character));
    if (found != tables_.ids.end()) return found->second;
    if (tables_.unknown) return kUnknown;
    refuse(
        "the character '{}' (U+{:04X}) is not in this model's vocabulary. Leave it out, or "
        "start from a model with a byte or bpe tokenizer",
        character < ' ' ? "" : to_utf8(character), static_cast<uint32_t>(character));
  }

  const TokenizerTables& tables_;
  std::array<int32_t, 256> byte_ids_{};
  AddedTokenFinder added_before_, added_after_;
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

// The lock is not held while the library opens, which may wait for a lock of its own.
std::shared_ptr<const LibraryTokenizer> Tokenizer::library() const {
  if (const std::lock_guard lock(library_->mutex); library_->opened) return library_->opened;
  std::shared_ptr<const LibraryTokenizer> opened;
  try {
    opened = libraries().open_tokenizer(json());
  } catch (const InputError& error) {
    refuse("a tokenizer with {} is left to Hugging Face's tokenizers, but {}",
           tables_->foreign_part, error.what());
  }
  const std::lock_guard lock(library_->mutex);
  if (!library_->opened) library_->opened = opened;
  return library_->opened;
}

Tokenizer::Encode Tokenizer::encoder() const {
  if (is_foreign()) {
    return [library = library(), size = size()](std::string_view text) {
      Ids ids = library->encode(text);
      for (const int32_t id : ids) {
        if (id >= size) refuse("the tokenizer gave the id {}, but has {} tokens", id, size);
      }
      return ids;
    };
  }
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

FramedPair Tokenizer::framed(const Ids& first, const Ids& second) const {
  const FramedPair& form = tables_->pair;
  FramedPair result;
  for (size_t i = 0; i < form.ids.size(); ++i) {
    const Ids token = {form.ids[i]};
    const Ids& part = token[0] >= 0                             ? token
                      : token[0] == TokenizerTables::kFirstText ? first
                                                                : second;
    result.ids.insert(result.ids.end(), part.begin(), part.end());
    result.types.resize(result.ids.size(), form.types[i]);
  }
  return result;
}

bool Tokenizer::crop(Ids& first, Ids* second, int64_t room) const {
  const int64_t one = std::ssize(first), other = second != nullptr ? std::ssize(*second) : 0;
  room = std::max<int64_t>(0, room);
  if (one + other <= room) return false;
  const auto keep = [&](Ids& ids, int64_t count) {
    if (tables_->crops_start) ids.erase(ids.begin(), ids.end() - count);
    ids.resize(count);
  };
  // The shorter text keeps up to half of the room, and the longer gets the rest.
  const int64_t shorter = std::min({one, other, room / 2});
  keep(first, one > other ? room - shorter : shorter);
  if (second != nullptr) keep(*second, room - std::ssize(first));
  return true;
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  if (is_foreign()) return library()->decode(ids);
  std::string bytes;
  for (const int32_t id : ids) bytes += bytes_of(id);
  if (tables_->kind == TokenizerTables::kWords && bytes.starts_with(' ')) bytes.erase(0, 1);
  return valid_utf8(bytes);
}

TextStream::TextStream(Tokenizer tokenizer, Ids before)
    : tokenizer_(std::move(tokenizer)), shown_(std::move(before)) {}

std::string TextStream::feed(int32_t id) {
  if (!tokenizer_.is_foreign()) return bytes_.feed(tokenizer_.bytes_of(id));
  waiting_.push_back(id);
  return take_waiting(false);
}

std::string TextStream::finish() { return waiting_.empty() ? bytes_.finish() : take_waiting(true); }

// A decoder may treat the first token apart, as by dropping its space. So the new tokens are
// decoded after some that were shown, and what they add is their text.
std::string TextStream::take_waiting(bool even_if_unfinished) {
  Ids both = shown_;
  both.insert(both.end(), waiting_.begin(), waiting_.end());
  const std::string text = tokenizer_.decode(both);
  if (text.ends_with("\uFFFD") && !even_if_unfinished) return "";
  const std::string old = tokenizer_.decode(shown_);
  shown_ = std::exchange(waiting_, {});
  return text.starts_with(old) ? text.substr(old.size()) : tokenizer_.decode(shown_);
}

}  // namespace tapeformer
