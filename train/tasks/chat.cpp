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

  Example lay_out_answer(const OrderedJson& prompt, const OrderedJson& text) const override {
    constexpr int64_t kNoLimit = 1 << 30;
    if (!format_) format_.emplace(*this);
    Row row;
    row.values["prompt"] = prompt;
    const int64_t asked = dialogue_of(row).size();
    row.values["completion"] = text;
    Dialogue dialogue = dialogue_of(row);
    std::fill_n(dialogue.is_scored.begin(), std::min(asked, dialogue.size()), false);
    std::vector<Example> parts = examples_of_dialogue(*format_, dialogue, kNoLimit, special_.end);
    if (parts.size() != 1) refuse("an answer must be a text, or one message of the assistant's");
    return std::move(parts.front());
  }

 private:
  mutable std::optional<ChatFormat> format_;  // made for the first answer that is laid out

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
