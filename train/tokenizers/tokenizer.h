#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "train/io/text.h"
#include "train/tokenizers/bpe.h"
#include "train/tokenizers/splitter.h"
#include "train/tokenizers/unicode.h"

namespace tapeformer {

using Ids = std::vector<int32_t>;

class LibraryTokenizer;

// A sequence of two texts, with the token type of each place.
struct FramedPair {
  Ids ids, types;
};

// What a tokenizer.json says, in the form that encoding uses.
struct TokenizerTables {
  // A foreign tokenizer is one that our reader does not reproduce exactly, such as SentencePiece's.
  // Hugging Face's library encodes and decodes for it, and we read only its tokens and framing.
  enum Kind { kCharacters, kBytes, kWordPiece, kWords, kForeign };
  static constexpr int32_t kFirstText = -1, kSecondText = -2;

  Kind kind = kBytes;                            // what a word is cut into before any merge
  std::vector<std::string> tokens;               // by id: the bytes that each stands for
  std::unordered_map<std::string, int32_t> ids;  // the reverse, without the added tokens
  Ids added;                                     // matched in the text before anything else
  Ids strip_left, strip_right;        // those of them that swallow the spaces beside them
  Ids special;                        // those of them that are not text
  Ids normalized;                     // those of them that are matched after the normalizer
  std::vector<std::string> patterns;  // each cuts the pieces of the one before
  std::vector<Splitter> splitters;
  Merges merges;
  bool whole_words_first = false;  // a word that is a token skips the merges
  bool add_prefix_space = false;
  Normalizer normalizer;
  std::optional<int32_t> unknown;  // the token for a word or symbol that cannot be spelt
  bool fuses_unknown = false;      // in a BPE, one such token stands for a run of symbols
  int64_t longest_word = 100;      // WordPiece spells no word of more characters
  Ids before, after;               // what frames one sequence, such as a start token
  FramedPair pair = {{kFirstText, kSecondText}, {0, 1}};  // what frames two
  bool crops_start = false;  // a text that is too long loses its start, and not its end
  std::string foreign_part;  // what makes it foreign, such as "the model Unigram"
};

// The ids that a model's files declare for each role, such as "eos".
using TokenRoles = std::map<std::string, Ids>;

// Text to ids and back. Every kind is described by a Hugging Face tokenizer.json, which is also
// what checkpoints store and exports write. Copies share their tables.
class Tokenizer {
 public:
  // `name` stands for the document in errors. With `format_1_tokens`, we run its pattern ourselves,
  // as checkpoint format 1 did, even where we would now leave that to Hugging Face's library.
  Tokenizer(std::string json, const std::string& name, bool format_1_tokens = false);
  // For a document from elsewhere. Its added tokens get the ids that Hugging Face would give them,
  // and it is refused at once if it is foreign and there is no library for it.
  static Tokenizer adopt(std::string json, const std::string& name);
  static Tokenizer from_file(const std::filesystem::path& path);
  // One token for each character of `texts`, in order of code point.
  static Tokenizer characters(const std::vector<std::string_view>& texts);
  // One token for each run between white space in the texts that `read` visits. Whole numbers come
  // first, in numeric order.
  using VisitText = std::function<void(std::string_view)>;
  static Tokenizer words(const std::function<void(const VisitText&)>& read);
  // Each byte's id is its value.
  static Tokenizer bytes();
  // For ids whose text is not known: each is spelt as its number.
  static Tokenizer numbers(int64_t size);
  static Tokenizer bpe(const BpeVocabulary& vocabulary);
  // With those of these special tokens that it lacks: under their ids in the vocabulary, or else
  // as its last ids.
  Tokenizer with_special_tokens(const std::vector<std::string>& names) const;

  // With `end` after each sequence, unless it frames its sequences already.
  Tokenizer closed_with(int32_t end) const;

  // tokenizer.json does not say which token ends a text, so that comes from the files beside it.
  // So does the Jinja template that lays out a conversation, if there is one.
  Tokenizer with_roles(TokenRoles roles, std::string chat_template = "") const {
    Tokenizer result = *this;
    result.roles_ = std::move(roles);
    result.chat_template_ = std::move(chat_template);
    return result;
  }
  // And the text that an embedder puts before each input, which `encode` does not add.
  Tokenizer with_default_prompt(std::string prompt) const {
    Tokenizer result = *this;
    result.default_prompt_ = std::move(prompt);
    return result;
  }
  const std::string& default_prompt() const { return default_prompt_; }
  const TokenRoles& roles() const { return roles_; }
  const std::string& chat_template() const { return chat_template_; }

  const std::string& json() const { return *json_; }
  const TokenizerTables& tables() const { return *tables_; }
  int64_t size() const { return std::ssize(tables_->tokens); }
  std::optional<int32_t> find_added(std::string_view name) const;
  bool is_special(int32_t id) const;
  bool is_foreign() const { return tables_->kind == TokenizerTables::kForeign; }

  // An added token's name gives its id, as in Hugging Face. A `char` tokenizer throws on an
  // unknown character.
  Ids encode(std::string_view text) const { return encoder()(text); }
  // The same, for one thread to call on many texts. It remembers words from one to the next.
  using Encode = std::function<Ids(std::string_view)>;
  Encode encoder() const;
  // Between the tokens that frame a sequence, if it has any.
  Ids framed(const Ids& ids) const;
  // As in [CLS] first [SEP] second [SEP].
  FramedPair framed(const Ids& first, const Ids& second) const;
  // Drops tokens from the longer text until the two together have at most `room`, as Hugging Face's
  // truncation does, on the side that tokenizer.json names. Returns whether it dropped any.
  bool crop(Ids& first, Ids* second, int64_t room) const;
  // The token's bytes, which need not be whole characters. Text comes from decode(), since a
  // foreign token's spaces may depend on its neighbours.
  const std::string& bytes_of(int32_t id) const { return tables_->tokens.at(id); }
  std::string decode(std::span<const int32_t> ids) const;

 private:
  struct Library {
    std::mutex mutex;
    std::shared_ptr<const LibraryTokenizer> opened;
  };

  // Opened at its first use, so that a model works from ids without it.
  std::shared_ptr<const LibraryTokenizer> library() const;

  std::shared_ptr<Library> library_ = std::make_shared<Library>();
  std::shared_ptr<const std::string> json_;
  std::shared_ptr<const TokenizerTables> tables_;
  TokenRoles roles_;
  std::string chat_template_, default_prompt_;
};

// A model's tokenizer.json or, if it has only that, BERT's vocab.txt.
std::filesystem::path tokenizer_file_in(const std::filesystem::path& folder);

// Turns tokens into text as they come. Part of a character waits for the rest.
class TextStream {
 public:
  // The text goes on from `before`, which decides whether its first word has a space.
  explicit TextStream(Tokenizer tokenizer, Ids before = {});

  std::string feed(int32_t id);
  std::string finish();

 private:
  std::string take_waiting(bool even_if_unfinished);

  Tokenizer tokenizer_;
  Utf8Stream bytes_;
  Ids shown_, waiting_;  // of a foreign tokenizer: the tokens last given out, and those since
};

// GPT-2's printable stand-ins for bytes, which tokenizer.json and GGUF spell tokens in.
std::string to_byte_alphabet(std::string_view bytes);

}  // namespace tapeformer
