#pragma once

#include "train/models/loading.h"
#include "train/models/model.h"
#include "train/tasks/chat_format.h"

namespace tapeformer {

// Answers as the assistant. It keeps its KV cache between calls, so if a dialogue only adds
// messages to the last one, only those are read.
class Conversation {
 public:
  // The model must outlive it.
  Conversation(const Model& model, const Model::Sampling& sampling);

  // Writes the next turn in pieces, and returns all of it. The turn is added to the dialogue, which
  // loses any old turns that had to make room for it.
  std::string answer(Dialogue& dialogue, const std::function<void(const std::string&)>& write);

  // What the user should know of the last answer, such as that it was cut off. Usually nothing.
  const std::string& remark() const { return remark_; }

 private:
  void read(const Ids& ids);

  const Model& model_;
  const ChatFormat format_;
  Model::Sampling sampling_;
  Random random_;
  std::optional<Generator> generator_;
  std::string remark_;
  bool has_forgotten_ = false;
};

}  // namespace tapeformer
