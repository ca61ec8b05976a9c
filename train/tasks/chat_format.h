#pragma once

#include <set>

#include "train/tasks/dialogue.h"
#include "train/tasks/standard_task.h"
#include "train/tokenizers/added_tokens.h"

namespace tapeformer {

// What a model reads in order to give a dialogue's next turn.
struct ChatPrompt {
  Ids ids;
  int64_t dropped = 0;          // how many of the oldest messages it leaves out, after the system's
  bool can_be_shorter = false;  // whether it has any more old turns
};

// How a model lays out a dialogue: by its task's Jinja template, or else the one it came with.
class ChatFormat {
 public:
  // Throws an InputError if the model has no template.
  explicit ChatFormat(const Task& task);

  // Some of a dialogue's messages, as text for `encode`. With `asking`, it ends in the header of
  // the assistant's next turn.
  std::string render(const Dialogue& dialogue, const OrderedJson& messages, bool asking) const;
  // A special token's name gives that token where the template wrote it, and is text where it was
  // typed in a message.
  Ids encode(std::string_view rendered) const;

  // Throws an InputError if the template would leave out some kind of thing that the dialogue has,
  // such as its tools. The reasoning of old answers may go, unless they are to be learnt.
  void check_places(const Dialogue& dialogue, bool for_training) const;

  // With as many old turns as fit in `most` tokens, which may be none. Throws an InputError if it
  // is still longer than `context`.
  ChatPrompt prompt(const Dialogue& dialogue, int64_t most, int64_t context) const;

  const Tokenizer& tokenizer() const { return tokenizer_; }
  // The token that closes the assistant's turn, and then any others that end a text.
  const Ids& end_tokens() const { return ends_; }

 private:
  std::string escaped(const std::string& json) const;
  void find_end_of_turn();

  Tokenizer tokenizer_;
  Tokenizer::Encode encode_;
  AddedTokenFinder special_names_;
  std::string template_;
  OrderedJson variables_ = OrderedJson::object();
  Ids ends_;
  mutable std::set<std::string> has_place_;  // what check_places has found one for
};

}  // namespace tapeformer
