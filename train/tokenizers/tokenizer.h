#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "train/tokenizers/bpe.h"
#include "train/tokenizers/splitter.h"
#include "train/tokenizers/unicode.h"

namespace tapeformer {

using Ids = std::vector<int32_t>;

// What a tokenizer.json says, in the form that encoding uses.
struct TokenizerTables {
  enum Kind { kCharacters, kBytes, kWordPiece };

  Kind kind = kBytes;                            // what a word is cut into before any merge
  std::vector<std::string> tokens;               // by id: the bytes that each stands for
  std::unordered_map<std::string, int32_t> ids;  // the reverse, without the added tokens
  Ids added;                                     // matched in the text before anything else
  Ids strip_left, strip_right;        // those of them that swallow the spaces beside them
  Ids special;                        // those of them that are not text
  std::vector<std::string> patterns;  // each cuts the pieces of the one before
  std::vector<Splitter> splitters;
  Merges merges;
  bool whole_words_first = false;  // a word that is a token skips the merges
  bool add_prefix_space = false;
  Normalizer normalizer;
  std::optional<int32_t> unknown;  // WordPiece's token for a word that it cannot spell
  Ids before, after;               // what frames one sequence, such as a start token
};

// The ids that a model's files declare for each role, such as "eos".
using TokenRoles = std::map<std::string, Ids>;

// Text to ids and back. Every kind is described by a Hugging Face tokenizer.json, which is also
// what checkpoints store and exports write. Copies share their tables.
class Tokenizer {
 public:
  // `name` stands for the document in errors.
  Tokenizer(std::string json, const std::string& name);
  static Tokenizer from_file(const std::filesystem::path& path);
  // One token for each character of `texts`, in order of code point.
  static Tokenizer characters(const std::vector<std::string_view>& texts);
  // Each byte's id is its value.
  static Tokenizer bytes();
  // For ids whose text is not known: each is spelt as its number.
  static Tokenizer numbers(int64_t size);
  static Tokenizer bpe(const BpeVocabulary& vocabulary);
  // With those of these special tokens that it lacks, as its last ids.
  Tokenizer with_special_tokens(const std::vector<std::string>& names) const;

  // With `end` after each sequence, unless it frames its sequences already.
  Tokenizer closed_with(int32_t end) const;

  // tokenizer.json does not say which token ends a text, so that comes from the files beside it.
  Tokenizer with_roles(TokenRoles roles) const {
    Tokenizer result = *this;
    result.roles_ = std::move(roles);
    return result;
  }
  const TokenRoles& roles() const { return roles_; }

  const std::string& json() const { return *json_; }
  const TokenizerTables& tables() const { return *tables_; }
  int64_t size() const { return std::ssize(tables_->tokens); }
  std::optional<int32_t> find_added(std::string_view name) const;
  bool is_special(int32_t id) const;

  // An added token's name gives its id, as in Hugging Face. Throws on an unknown character.
  Ids encode(std::string_view text) const { return encoder()(text); }
  // The same, for one thread to call on many texts. It remembers words from one to the next.
  using Encode = std::function<Ids(std::string_view)>;
  Encode encoder() const;
  // Between the tokens that frame a sequence, if it has any.
  Ids framed(const Ids& ids) const;
  // The token's bytes, which need not be whole characters.
  const std::string& bytes_of(int32_t id) const { return tables_->tokens.at(id); }
  std::string decode(std::span<const int32_t> ids) const;

 private:
  std::shared_ptr<const std::string> json_;
  std::shared_ptr<const TokenizerTables> tables_;
  TokenRoles roles_;
};

// GPT-2's printable stand-ins for bytes, which tokenizer.json and GGUF spell tokens in.
std::string to_byte_alphabet(std::string_view bytes);

}  // namespace tapeformer
