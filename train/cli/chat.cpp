#include <unistd.h>

#include <iostream>

#include "train/cli/sampling.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/models/conversation.h"
#include "train/models/loading.h"

namespace tapeformer::cli {
namespace {

struct Chat {
  Positionals model;
  std::optional<std::string> prompt, system;
  Sampling sampling;

  Command describe() {
    return {"chat", "Talk with a model that has a chat template",
            "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
            model.as_model(
                sampling.after({{"--prompt", &prompt, "Print the answer to this alone, and end"},
                                {"--system", &system, "The system message"}}))};
  }

  int run() const {
    const Model loaded(open_for_answers(model.path, model.overrides));
    Conversation conversation(loaded, sampling.chosen());
    Dialogue dialogue;
    const auto add = [&](const char* role, const std::string& content) {
      if (valid_utf8(content) != content) refuse("the {} message is not UTF-8", role);
      dialogue.add(chat_message(role, content));
    };
    const auto reply_to = [&](const std::string& text) {
      add("user", text);
      conversation.answer(dialogue, print);
      print("\n");
      if (!conversation.remark().empty()) note(conversation.remark());
    };
    if (system) add("system", *system);
    if (prompt) {
      reply_to(*prompt);
      return 0;
    }
    const bool is_typed = isatty(STDIN_FILENO) != 0;
    if (is_typed) note("Type a message and press Enter. Ctrl-D ends the conversation.");
    for (std::string line;;) {
      if (is_typed) std::fputs("> ", stderr);
      if (!std::getline(std::cin, line)) return 0;
      if (line.ends_with('\r')) line.pop_back();
      if (!is_blank(line)) reply_to(line);
    }
  }
};

}  // namespace

Command chat_command() { return make_command<Chat>(); }

}  // namespace tapeformer::cli
