// A source and its target, such as a sentence and its translation. Only the target is scored.

#include <algorithm>

#include "core/check.h"
#include "train/data/pair_source.h"
#include "train/io/progress.h"
#include "train/tasks/row_task.h"
#include "train/tasks/text_task.h"
#include "train/tasks/translation.h"

namespace tapeformer {
namespace {

class Pairs : public StandardTask {
 public:
  using StandardTask::StandardTask;

  // In a single stack, the answer follows its source and a separator.
  Prompt prompt(const Ids& text) const override {
    if (has_two_stacks()) return StandardTask::prompt(text);
    return {joined({config_.data.format_1_tokens ? text : framed(text), {special_.separator}})};
  }
  bool answers() const override { return true; }
  TextContinuation continuation() const override {
    TextContinuation way = StandardTask::continuation();
    way.unwritten = special_.opening;
    return way;
  }

  Columns input_columns(const DataConfig& data) const override {
    Column source = pair_columns(data).front();
    if (data.source_field == DataConfig().source_field) source.named = data.text_field;
    source.usual = {{"source"}, {"text", "prompt", "instruction", "question", "input"}};
    return {source};
  }

  std::vector<OrderedJson> predict(const Transformer& model, std::span<const Row> rows,
                                   int64_t tokens) const override {
    std::vector<OrderedJson> results;
    for (const Translation& answer : translate_rows(*this, model, rows, 1, tokens)) {
      results.emplace_back()["answer"] = answer.text;
      mark_if_truncated(results.back(), answer.truncated, answer.out_of_tokens);
    }
    return results;
  }

  Example lay_out_answer(const Row& row) const override {
    const OrderedJson &prompt = member(row.values, "prompt"), &text = row.values["completion"];
    if (!prompt.is_string() || !text.is_string())
      refuse("the base pairs lays out two texts. For messages, take the base chat");
    return from_pair(encode(prompt), encode(text));
  }

 private:
  Example from_pair(const Ids& source, const Ids& target) const {
    if (has_two_stacks())
      return teacher_forced(joined({special_.opening, source}), joined({special_.opening, target}),
                            special_);
    const Ids question = prompt(source).tokens;
    return shifted(joined({question, target, {special_.end}}), std::ssize(question));
  }

  // As much of a pair as fits. In one stack, the source leaves half of the context to its target.
  Example cropped(Ids source, const Ids& target) const {
    const Prompt frame = prompt({});
    const int64_t room = has_two_stacks() ? config_.source_length() - std::ssize(frame.source)
                                          : example_length() / 2 - std::ssize(frame.tokens);
    source.resize(std::clamp<int64_t>(room, 0, std::ssize(source)));
    Example example = from_pair(source, target);
    example.tokens.resize(std::min<int64_t>(std::ssize(example.tokens), example_length()));
    example.targets.resize(example.tokens.size());
    example.truncated = true;
    return example;
  }

  // A pair that is too long would teach the model to make things up, so training leaves it out.
  // Scoring counts it as a miss.
  std::unique_ptr<Dataset> examples_of(const Split& split, Need need) const override {
    const Tokenizer::Encode encode = tokenizer_.encoder();
    std::vector<Example> examples;
    int64_t too_long = 0;
    for_rows(split, [&](const Row& row, int64_t number) {
      const Ids source = encode(row.text("source")), target = encode(row.text("target"));
      Example example = from_pair(source, target);
      if (std::ssize(example.tokens) > example_length() ||
          std::ssize(example.source) > config_.source_length()) {
        ++too_long;
        if (need == Need::kFullWindow) return;
        example = cropped(source, target);
      }
      examples.emplace_back(std::move(example)).row = number;
    });
    const int64_t pairs = split.end - split.begin;
    const std::string account =
        fmt::format("{} of the {} in {} do not fit model.context ({})", with_commas(too_long),
                    counted(pairs, "pair"), split.name, example_length());
    if (need == Need::kFullWindow && too_long > pairs / 4)
      refuse("{}. Raise it, leave it unset for a new model, or split those pairs", account);
    if (too_long > 0)
      note(account + (need == Need::kFullWindow ? ", and are left out" : ", and count as misses"));
    return dataset_of_rows(split, std::move(examples));
  }
};

std::vector<std::string> pair_token_names(const Config& config) {
  if (config.model.family == Family::kEncoderDecoder) return {};
  return {SpecialTokens::kEnd, SpecialTokens::kSeparator};
}

}  // namespace

TaskKind pairs_task() {
  return {.name = "pairs",
          .make = construct<Pairs>,
          .families = {Family::kDecoder, Family::kPrefix, Family::kEncoderDecoder},
          .tokens = pair_token_names,
          .open = open_pairs};
}

}  // namespace tapeformer
