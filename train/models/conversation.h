#pragma once

#include "train/models/text_model.h"
#include "train/tasks/chat_format.h"

namespace tapeformer {

// Answers as the assistant. It keeps its KV cache, so when the messages are those of the last call
// and its answer, and then more, only the new ones are read.
class Conversation {
 public:
  // The model must outlive it.
  Conversation(const TextModel& model, const TextModel::Sampling& sampling);

  // Writes the next turn in pieces, and returns all of it.
  std::string answer(const Json& messages, const std::function<void(const std::string&)>& write);

  // Whether the last answer ended at a limit, and not at its end token.
  bool is_cut() const { return is_cut_; }

 private:
  void read(const std::string& prompt);

  const TextModel& model_;
  const ChatFormat format_;
  TextModel::Sampling sampling_;
  Random random_;
  std::optional<Generator> generator_;
  std::string text_;  // what the generator holds
  Ids ids_;           // likewise
  bool is_cut_ = false;
};

}  // namespace tapeformer
