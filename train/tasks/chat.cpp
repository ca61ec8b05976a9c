// Conversations, laid out by the model's chat template. Only the assistant's turns are scored.

#include <algorithm>

#include "train/io/progress.h"
#include "train/tasks/chat_examples.h"
#include "train/tasks/chat_layout.h"
#include "train/tasks/row_task.h"

namespace tapeformer {
namespace {

class Chat : public StandardTask {
 public:
  using StandardTask::StandardTask;

  std::string chat_template() const override {
    const std::string& given = tokenizer_.chat_template();
    return given.empty() ? default_chat_template(tokenizer_) : given;
  }

  Ids end_tokens() const override { return ChatFormat(*this).end_tokens(); }
  // `sample` continues plain text, so it needs no template.
  TextContinuation continuation() const override { return {special_.ends}; }

  // The completion may repeat its prompt, and then only what follows the user's last turn counts.
  Example lay_out_answer(const Row& row) const override {
    Row whole = row;
    int64_t asked = 0;
    if (row.values.contains("prompt")) {
      Row question = row;
      question.values.erase("completion");
      const Dialogue before = dialogue_of(question);
      if (before.is_from(before.size() - 1, "assistant"))
        refuse("the prompt ends in a message of the assistant's, so it has its answer already");
      asked = before.size();
    } else {
      whole.values["prompt"] = row.values["completion"];
      whole.values.erase("completion");
    }
    Dialogue dialogue = dialogue_of(whole);
    if (asked == 0 &&
        (dialogue.size() == 1 || !dialogue.is_from(dialogue.size() - 1, "assistant"))) {
      refuse(
          "with no column for the prompt, each answer must be a list of messages: the question, "
          "and then the assistant's. Add a column \"prompt\", or name one in data.text_field");
    }
    asked = std::min(std::max(asked, dialogue.starts().back()), dialogue.size());
    std::fill_n(dialogue.is_scored.begin(), asked, false);
    std::vector<Example> parts = examples_of_dialogue(format(), dialogue, kNoLimit, special_.end);
    if (parts.size() != 1) refuse("an answer must be a text, or one message of the assistant's");
    return std::move(parts.front());
  }

  Prompt lay_out_question(const Row& row) const override {
    Dialogue dialogue = dialogue_of(row);
    dialogue.remove_last_answers();
    return {format().prompt(dialogue, kNoLimit, kNoLimit).ids};
  }

 private:
  static constexpr int64_t kNoLimit = 1 << 30;
  mutable std::optional<ChatFormat> format_;  // made for the first row that is laid out

  const ChatFormat& format() const { return format_ ? *format_ : format_.emplace(*this); }

  bool targets_are_answers() const override { return true; }

  std::unique_ptr<Dataset> examples_of(const Split& split, Need /*need*/) const override {
    const ChatFormat format(*this);
    std::vector<Example> examples;
    int64_t too_long = 0, unanswered = 0;
    for_rows(split, [&](const Row& row, int64_t number) {
      std::vector<Example> parts =
          examples_of_dialogue(format, dialogue_of(row), example_length(), special_.end);
      unanswered += parts.empty() ? 1 : 0;
      too_long += std::ranges::any_of(parts, &Example::truncated) ? 1 : 0;
      for (Example& part : parts) examples.emplace_back(std::move(part)).row = number;
    });
    if (too_long > 0) {
      note(
          fmt::format("{} in {} did not fit model.context, and became several examples. Later "
                      "answers lack the oldest text",
                      counted(too_long, "chat"), split.name));
    }
    if (unanswered > 0) {
      note(fmt::format(
          "left out {} in {}, as having no answer to learn: no completion, and no turn of the role "
          "\"assistant\" with a weight",
          counted(unanswered, "row"), split.name));
    }
    return dataset_of_rows(split, std::move(examples));
  }
};

std::shared_ptr<Source> open_chats(const Paths& /*paths*/, const Paths& files,
                                   const DataConfig& config) {
  return std::make_shared<RowSource>(
      identify_rows(files, config), config,
      [&](const DataFile& file) { return stream_chats(file, config); },
      RowRules{.more_text = kChatLayoutText});
}

}  // namespace

TaskKind chat_task() {
  return {.name = "chat",
          .make = construct<Chat>,
          .families = {Family::kDecoder},
          .tokens = [](const Config&) { return std::vector<std::string>{SpecialTokens::kEnd}; },
          .open = open_chats,
          .draws_in_epochs = true};
}

}  // namespace tapeformer
