#pragma once

// A chat template as the fixed texts between its messages, for readers that cannot run Jinja.

#include "train/tasks/task.h"

namespace tapeformer {

// A dialogue is a system message or none, and then questions and answers in turn.
struct ChatLayout {
  std::string before_first_question;  // with no system message. It may hold a default one
  std::string before_answer, before_later_question;
  std::string after_last_question;  // it asks for the answer
  bool has_system = true;
  std::string before_system, after_system;
};

// The Jinja template that the objective `chat` gives a model which has none.
std::string default_chat_template(const Tokenizer& tokenizer);

// That of a task whose model has a chat template. Throws an InputError if that is no such simple
// frame, or is another's and there is no library to run it.
ChatLayout chat_layout_of(const Task& task);

}  // namespace tapeformer
