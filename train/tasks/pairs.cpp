// A source and its target, such as a sentence and its translation. Only the target is scored.

#include <algorithm>

#include "core/check.h"
#include "train/io/progress.h"
#include "train/tasks/text_task.h"

namespace tapeformer {
namespace {

class Pairs : public Task {
 public:
  using Task::Task;

  // In a single stack, the answer follows its source and a separator.
  Prompt prompt(const Ids& text) const override {
    if (has_two_stacks()) return Task::prompt(text);
    return {joined({config_.data.as_format_1 ? text : framed(text), {special_.separator}})};
  }
  bool answers() const override { return true; }

 private:
  Example from_pair(const Ids& source, const Ids& target) const {
    if (has_two_stacks()) return teacher_forced(source, target, special_);
    const Ids question = prompt(source).tokens;
    return shifted(joined({question, target, {special_.end}}), std::ssize(question));
  }

  std::unique_ptr<Dataset> examples_of(const Split& split, Need /*need*/) const override {
    const auto& rows = dynamic_cast<const TextRows&>(*split.source);
    const Tokenizer::Encode encode = tokenizer_.encoder();
    std::vector<Example> examples;
    for (int64_t i = split.begin; i < split.end; ++i) {
      try {
        Example example = from_pair(encode(rows.row(i)[0]), encode(rows.row(i)[1]));
        if (std::ssize(example.tokens) <= config_.model.context &&
            std::ssize(example.source) <= config_.model.source_context())
          examples.push_back(std::move(example));
      } catch (const InputError& error) {
        refuse("{}, pair {}: {}", split.name, i + 1, error.what());
      }
    }
    const int64_t pairs = split.end - split.begin;
    if (examples.empty()) {
      refuse(
          "{} has {} pairs, and needs at least 1 that fits model.context. Add pairs, raise "
          "model.context, or change data.validation_fraction",
          split.name, pairs);
    }
    if (std::ssize(examples) < pairs) {
      note(fmt::format("left out {} of the {} pairs in {}, as longer than model.context",
                       pairs - std::ssize(examples), pairs, split.name));
    }
    return list_dataset(std::move(examples));
  }
};

std::vector<std::string> pair_token_names(const Config& config) {
  if (config.model.family == Family::kEncoderDecoder) return {};
  return {SpecialTokens::kEnd, SpecialTokens::kSeparator};
}

}  // namespace

TaskKind pairs_task() {
  return {.name = "pairs",
          .families = {Family::kDecoder, Family::kPrefix, Family::kEncoderDecoder},
          .make = construct<Pairs>,
          .tokens = pair_token_names,
          .open = open_pairs};
}

}  // namespace tapeformer
