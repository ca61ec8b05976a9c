#include "train/lab/prompt_probe.h"

#include <algorithm>

#include "autograd/ops.h"
#include "core/check.h"
#include "train/data/batch.h"
#include "train/io/progress.h"
#include "train/io/text.h"

namespace tapeformer {

PromptProbe::PromptProbe(const StoredModel& stored, const std::string& prompt,
                         const std::optional<std::string>& answer)
    : task_(task_of(stored)), input_(task_->prompting().prediction_input(prompt)) {
  if (answer) {
    const Ids ids = task_->tokenizer().encode(*answer);
    if (ids.size() != 1) refuse("--answer must be one token, and '{}' is {}", *answer, ids.size());
    answer_ = ids[0];
  }
  model_ = load_transformer(stored);
  model_->parameters().freeze([](const ParameterSpec&) { return true; });
  if (!answer) {
    const std::vector<float> all = logits().value().to_vector();
    answer_ = static_cast<int32_t>(std::ranges::max_element(all) - all.begin());
  }
}

PromptProbe PromptProbe::with_prompt(const std::string& prompt) const {
  PromptProbe other = *this;
  other.input_ = task_->prompting().prediction_input(prompt);
  return other;
}

Var PromptProbe::logits(int64_t copies, const Hooks* hooks) const {
  ModelInput input = collate(std::vector(copies, example())).input;
  input.hooks = hooks;
  const Var hidden = slice(model_->hidden(input), 1, place(), place() + 1);
  return model_->head(reshape(hidden, {copies, model_->config().width}));
}

Var PromptProbe::probabilities(int64_t copies, const Hooks* hooks) const {
  return slice(softmax(logits(copies, hooks)), 1, answer_, answer_ + 1);
}

std::vector<double> PromptProbe::after_edits(const std::string& site, int64_t trials,
                                             const Edit& edit) const {
  constexpr int64_t kBatchTokens = 1024;
  const int64_t most = std::max<int64_t>(
      1, kBatchTokens / (std::ssize(example().tokens) + std::ssize(example().source)));
  std::vector<double> results;
  for (int64_t first = 0; first < trials; first += most) {
    check_for_stop();
    show_status("changing " + site);
    Hooks hooks;
    hooks.edit(site, [&](const Site&, const Var& x) { return edit(x, first); });
    for (const float p : probabilities(std::min(most, trials - first), &hooks).value().to_vector())
      results.push_back(p);
  }
  return results;
}

std::string token_label(const Tokenizer& tokenizer, int32_t id) {
  constexpr size_t kLongest = 14;
  std::string label;
  for (const char letter : tokenizer.bytes_of(id).substr(0, kLongest)) {
    if (letter == ' ' || letter == '\n') {
      label += letter == ' ' ? "␣" : "↵";
    } else {
      label += letter;
    }
  }
  return valid_utf8(label);
}

}  // namespace tapeformer
