#pragma once

#include "train/tasks/task.h"

namespace tapeformer {

// How a model lays out a conversation: by its task's Jinja template, or else the one it came with.
// Messages are a JSON array of objects with a "role" and a "content".
class ChatFormat {
 public:
  // Throws an InputError if the model has no template.
  explicit ChatFormat(const Task& task);

  // With `asking`, it ends in the header of the assistant's next turn.
  std::string render(const Json& messages, bool asking) const;
  // The token that closes the assistant's turn, and then any others that end a text.
  const Ids& end_tokens() const { return ends_; }

  // A row has messages, or a prompt and perhaps its completion.
  static Columns columns(const DataConfig& data, bool with_answer);
  static Json messages_of(const Row& row);

 private:
  std::string template_, variables_;
  Ids ends_;
};

}  // namespace tapeformer
