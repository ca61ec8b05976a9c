#include "train/tasks/standard_task.h"

#include "core/check.h"
#include "train/io/json.h"
#include "train/io/text.h"
#include "train/tasks/chat_format.h"
#include "train/tasks/generation.h"
#include "train/tasks/row_task.h"
#include "train/tasks/unigram.h"

namespace tapeformer {

std::optional<double> StandardTask::baseline_loss(const Dataset& training,
                                                  const Dataset& validation,
                                                  const Score& score) const {
  const UnigramOptions rules{tokenizer_.size(), targets_are_answers(), special_.sentinels};
  return unigram_loss(rules, training, validation, score.examples);
}

Prompt StandardTask::lay_out_question(const Row& row) const {
  if (!member(row.values, "prompt").is_string())
    refuse("the base {} takes a prompt as a text. For messages, take the base chat",
           setup().kind->name);
  return prompt(encode(row.text("prompt")));
}

Example StandardTask::lay_out_answer(const Row& /*row*/) const {
  refuse(
      "only the bases chat and pairs lay out an answer, and not {}. Make the example with encode",
      setup().kind->name);
}

// A target that is the next token is marked where it stands. Any other follows its place.
std::string StandardTask::show(const Example& example) const {
  std::string text = example.source.empty() ? "" : tokenizer_.decode(example.source) + " → ";
  TextStream stream(tokenizer_);
  bool is_open = false;
  const auto put = [&](int32_t token, bool is_scored) {
    if (std::exchange(is_open, is_scored) != is_scored) text += is_scored ? "⟦" : "⟧";
    text += stream.feed(token);
  };
  bool is_target = false;  // whether the last place's target is this token
  for (size_t i = 0; i < example.tokens.size(); ++i) {
    put(example.tokens[i], is_target);
    const int32_t target = example.targets[i];
    is_target = config_.model.family != Family::kEncoder && i + 1 < example.tokens.size() &&
                example.tokens[i + 1] == target;
    if (target != kNoTarget && !is_target) put(target, true);
  }
  return text + stream.finish() + (is_open ? "⟧" : "");
}

// It is the prompt around a placeholder, so the template and the task cannot disagree.
std::string StandardTask::chat_template() const {
  if (!answers() || has_two_stacks()) return "";
  constexpr int32_t kText = -1;
  const auto spelt = [&](const Ids& ids) {
    std::string jinja;
    for (const int32_t id : ids) {
      jinja += "{{ " + (id == kText ? "message['content']" : Json(tokenizer_.bytes_of(id)).dump()) +
               " }}";
    }
    return jinja;
  };
  return "{% for message in messages %}{% if message['role'] == 'assistant' %}" +
         spelt({kText, special_.end}) + "{% else %}" + spelt(prompt({kText}).tokens) +
         "{% endif %}{% endfor %}";
}

Prompt StandardTask::prompt(const Ids& text) const {
  if (has_two_stacks()) return {{special_.start}, framed(text)};
  if (const Ids ids = framed(text); !ids.empty()) return {ids};
  // With no text at all, a token that usually comes before one.
  if (special_.end != SpecialTokens::kAbsent) return {{special_.end}};
  const auto newline = tokenizer_.tables().ids.find("\n");
  return {{newline != tokenizer_.tables().ids.end() ? newline->second : 0}};
}

Columns StandardTask::input_columns(const DataConfig& data) const {
  return chat_columns(data, false);
}

RowStream StandardTask::open_input(const DataFile& file, const DataConfig& data) const {
  return stream_rows(file, data, input_columns(data));
}

// A model that writes is asked through its chat template.
std::vector<OrderedJson> StandardTask::predict(const Transformer& model, std::span<const Row> rows,
                                               int64_t tokens) const {
  const ChatFormat format(*this);
  const int64_t context = config_.model.context;
  std::vector<Dialogue> dialogues;
  std::vector<ChatPrompt> asked;
  std::vector<Prompt> prompts;
  for_rows(rows, [&](const Row& row, int64_t) {
    dialogues.emplace_back(dialogue_of(row)).remove_last_answers();
    prompts.push_back({asked.emplace_back(format.prompt(dialogues.back(), context, context)).ids});
  });
  std::vector<Continuation> answers = continue_prompts(model, prompts, format.end_tokens(), tokens);
  std::vector<OrderedJson> results;
  for (size_t i = 0; i < answers.size(); ++i) {
    // An answer that ran out of context is written again, after fewer old turns.
    while (!answers[i].ended && std::ssize(answers[i].ids) < tokens && asked[i].can_be_shorter) {
      asked[i] = format.prompt(dialogues[i], std::ssize(asked[i].ids) / 2, context);
      const Prompt shorter{asked[i].ids};
      answers[i] = continue_prompts(model, {&shorter, 1}, format.end_tokens(), tokens).front();
    }
    results.emplace_back()["answer"] = valid_utf8(tokenizer_.decode(answers[i].ids));
    const bool is_cut = !answers[i].ended, has_room = std::ssize(answers[i].ids) < tokens;
    mark_if_truncated(results.back(), (is_cut && has_room) || asked[i].dropped > 0,
                      is_cut && !has_room);
  }
  return results;
}

PredictionInput StandardTask::at_end_of(const Prompt& prompt) {
  const auto last = static_cast<int32_t>(prompt.tokens.size() - 1);
  Example example{
      .tokens = prompt.tokens, .source = prompt.source, .prefix = prompt.blank ? last : last + 1};
  for (int32_t i = 0; prompt.blank && i <= last; ++i) {
    example.positions.push_back(i < last ? i : static_cast<int32_t>(*prompt.blank));
    example.span_positions.push_back(i < last ? 0 : 1);
  }
  return {example, last};
}

PredictionInput StandardTask::prediction_input(const std::string& text) const {
  return at_end_of(prompt(tokenizer_.encode(text)));
}

std::vector<std::vector<Candidate>> StandardTask::fill(const Transformer& /*model*/,
                                                       const std::string& /*text*/,
                                                       int64_t /*count*/) const {
  refuse("this model was trained with objective.kind: {}, which has no blanks. Use {}",
         task_kind(config_).name, answers() ? "translate" : "sample");
}

}  // namespace tapeformer
