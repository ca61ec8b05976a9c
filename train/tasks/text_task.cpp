#include "train/tasks/text_task.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "train/tasks/generation.h"

namespace tapeformer {

std::unique_ptr<Dataset> TextTask::examples_of(const Split& split, Need need) const {
  constexpr double kShortShare = 0.25;
  Windows windows{window(), stride(), std::bind_front(&TextTask::from_text, this)};
  if (has_short_windows()) {
    windows.are_framed = true;
    windows.draw_length = [full = window()](Random& random) {
      return random.uniform() < kShortShare ? 2 + random.below(full - 1) : full;
    };
  }
  return windows_of(split, need, windows);
}

Prompt SpanTask::checked_prompt(const std::vector<Ids>& pieces,
                                const std::vector<Ids>& spans) const {
  Prompt prompt = blank_prompt(pieces, spans);
  const int64_t length = std::ssize(has_two_stacks() ? prompt.source : prompt.tokens);
  if (length > config_.model.context) {
    refuse("the prompt takes {} tokens, but model.context is {}", length, config_.model.context);
  }
  return prompt;
}

// About the first blank, or else one at the end.
PredictionInput SpanTask::prediction_input(const std::string& text) const {
  const std::vector<Ids> pieces = pieces_around_blanks(tokenizer_, text);
  return at_end_of(pieces.size() > 1 ? checked_prompt(pieces, {}) : prompt(pieces[0]));
}

// One candidate for each blank: the greedy span.
std::vector<std::vector<Candidate>> SpanTask::fill(const Transformer& model,
                                                   const std::string& text,
                                                   int64_t /*count*/) const {
  const std::vector<Ids> pieces = pieces_to_fill(tokenizer_, text);
  std::vector<std::vector<Candidate>> blanks;
  for (std::vector<Ids> spans; spans.size() + 1 < pieces.size();) {
    const Span span = likeliest_span(model, checked_prompt(pieces, spans), continuation().ends);
    blanks.push_back({{tokenizer_.decode(span.ids), span.probability}});
    spans.push_back(span.ids);
  }
  return blanks;
}

Example shifted(const Ids& text, int64_t prefix) {
  Example example{.tokens = {text.begin(), text.end() - 1},
                  .targets = {text.begin() + 1, text.end()},
                  .prefix = static_cast<int32_t>(prefix)};
  std::fill_n(example.targets.begin(), prefix - 1, kNoTarget);
  return example;
}

Example teacher_forced(const Ids& source, const Ids& target, const SpecialTokens& special) {
  return {.tokens = joined({{special.start}, target}),
          .targets = joined({target, {special.end}}),
          .source = joined({source, {special.end}})};
}

int64_t share_of(int64_t count, double rate) {
  return std::llrint(static_cast<double>(count) * rate);
}

std::vector<int64_t> random_partition(int64_t total, int64_t parts, Random& random) {
  std::vector<char> cut_after(total - 1);
  std::fill_n(cut_after.begin(), parts - 1, 1);
  random.shuffle(std::span(cut_after));
  std::vector<int64_t> lengths = {1};
  for (const char cut : cut_after) {
    if (cut != 0) lengths.push_back(0);
    ++lengths.back();
  }
  return lengths;
}

void extend(Ids& ids, const Ids& text, int64_t begin, int64_t length) {
  ids.insert(ids.end(), text.begin() + begin,
             length < 0 ? text.end() : text.begin() + begin + length);
}

}  // namespace tapeformer
