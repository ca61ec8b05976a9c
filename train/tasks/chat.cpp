// Conversations, laid out by the model's chat template. Only the assistant's turns are scored.

#include <algorithm>

#include "train/io/progress.h"
#include "train/tasks/chat_format.h"
#include "train/tasks/row_task.h"
#include "train/tasks/text_task.h"

namespace tapeformer {
namespace {

bool begins_with(const Ids& ids, const Ids& start) {
  return std::ranges::mismatch(ids, start).in2 == start.end();
}

class Chat : public Task {
 public:
  using Task::Task;

  // The default needs no new token, so it suits a model whose embedding is frozen.
  std::string chat_template() const override {
    if (!tokenizer_.chat_template().empty()) return tokenizer_.chat_template();
    std::string start;
    for (const int32_t id : tokenizer_.tables().before) start += tokenizer_.bytes_of(id);
    return "{{ " + Json(start).dump() + R"( }}{% for message in messages %})" +
           R"({{ '### ' + message['role'] + '\n' + message['content'] }})" +
           R"({% if message['role'] == 'assistant' %}{{ )" +
           Json(tokenizer_.bytes_of(special_.end)).dump() +
           R"( }}{% endif %}{{ '\n' }}{% endfor %}{% if add_generation_prompt %}{{ '### assistant\n' }}{% endif %})";
  }

  Ids end_tokens() const override { return ChatFormat(*this).end_tokens(); }

 private:
  bool targets_are_answers() const override { return true; }

  // The conversation up to and with the assistant's turn at `index`, of which only that is scored.
  Example last_turn(const ChatFormat& format, const Tokenizer::Encode& encode, const Json& messages,
                    int64_t index) const {
    const auto up_to = [&](int64_t end) { return Json(messages.begin(), messages.begin() + end); };
    const std::string whole = format.render(up_to(index + 1), false);
    std::string before = format.render(up_to(index), true);
    // Some templates ask for an answer with more of a header than they give a finished one.
    size_t shared = std::ranges::mismatch(before, whole).in1 - before.begin();
    while (shared < before.size() && !starts_character(before[shared])) --shared;
    before.resize(shared);

    const Ids prompt = encode(before);
    Ids ids = encode(whole);
    // An answer's first token may have merged with its header, as it cannot when it is generated.
    if (!begins_with(ids, prompt)) ids = joined({prompt, encode(whole.substr(shared))});
    const Ids& ends = format.end_tokens();
    const auto end =
        std::find_first_of(ids.rbegin(), ids.rend() - std::ssize(prompt), ends.begin(), ends.end());
    if (end.base() - ids.begin() > std::ssize(prompt)) {
      ids.erase(end.base(), ids.end());
    } else {
      ids.push_back(special_.end);
    }
    if (prompt.empty()) refuse("the chat template puts nothing before an answer");
    return shifted(ids, std::ssize(prompt));
  }

  // A conversation is one example, unless its template rewrites earlier turns as later ones come.
  std::unique_ptr<Dataset> examples_of(const Split& split, Need /*need*/) const override {
    const ChatFormat format(*this);
    const Tokenizer::Encode encode = tokenizer_.encoder();
    std::vector<Example> examples;
    int64_t too_long = 0, unanswered = 0;
    for_rows(split, [&](const Row& row, int64_t number) {
      const Json messages = ChatFormat::messages_of(row);
      bool answered = false;
      for (int64_t i = 1; i < static_cast<int64_t>(messages.size()); ++i) {
        if (messages[i]["role"] != "assistant") continue;
        answered = true;
        Example turn = last_turn(format, encode, messages, i);
        turn.row = number;
        if (std::ssize(turn.tokens) > config_.model.context) {
          ++too_long;
          continue;
        }
        if (!examples.empty() && examples.back().row == number &&
            begins_with(turn.tokens, examples.back().tokens)) {
          std::ranges::copy(examples.back().targets, turn.targets.begin());
          examples.pop_back();
        }
        examples.push_back(std::move(turn));
      }
      unanswered += answered ? 0 : 1;
    });
    if (too_long > 0)
      note(fmt::format("left out {} in {}, as ending past model.context",
                       counted(too_long, "answer"), split.name));
    if (unanswered > 0)
      note(fmt::format(
          "left out {} in {}, as having no completion and no turn of the role \"assistant\"",
          counted(unanswered, "row"), split.name));
    return dataset_of_rows(split, std::move(examples));
  }
};

std::shared_ptr<Source> open_chats(const Paths& /*paths*/, const Paths& files,
                                   const DataConfig& config) {
  return std::make_shared<RowSource>(
      identify_rows(files, config), config,
      [&](const DataFile& file) {
        return stream_rows(file, config, ChatFormat::columns(config, true));
      },
      RowRules{.more_text = "### user assistant system\n"});
}

}  // namespace

TaskKind chat_task() {
  return {.name = "chat",
          .families = {Family::kDecoder},
          .make = construct<Chat>,
          .tokens = [](const Config&) { return std::vector<std::string>{SpecialTokens::kEnd}; },
          .open = open_chats,
          .draws_in_epochs = true};
}

}  // namespace tapeformer
