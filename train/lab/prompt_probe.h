#pragma once

#include <optional>
#include <string>
#include <vector>

#include "train/models/loading.h"

namespace tapeformer {

// One prediction of a model, which can be made again with hooks to see what they do to the answer.
class PromptProbe {
 public:
  // `answer` is one token's text; by default, the likeliest. The model is loaded frozen, in f32.
  PromptProbe(const StoredModel& stored, const std::string& prompt,
              const std::optional<std::string>& answer);
  // The same model and answer, after another prompt.
  PromptProbe with_prompt(const std::string& prompt) const;

  const Transformer& model() const { return *model_; }
  const Task& task() const { return *task_; }
  const Example& example() const { return input_.example; }
  // Whose prediction is the answer: the first [MASK], or else the last token.
  int64_t place() const { return input_.place; }
  int32_t answer() const { return answer_; }

  // [copies, vocabulary], at that place, from a batch that repeats the prompt.
  Var logits(int64_t copies = 1, const Hooks* hooks = nullptr) const;
  // The answer's probability: [copies, 1].
  Var probabilities(int64_t copies = 1, const Hooks* hooks = nullptr) const;

  // The answer's probability in each of `trials` passes, which run in batches. `edit` gets the
  // value at `site` for one batch, whose first row is the trial `first`.
  using Edit = std::function<Var(const Var& x, int64_t first)>;
  std::vector<double> after_edits(const std::string& site, int64_t trials, const Edit& edit) const;

 private:
  std::shared_ptr<Transformer> model_;
  std::shared_ptr<const Task> task_;
  PredictionInput input_;
  int32_t answer_ = 0;
};

// A token's text, with its spaces and line ends made visible.
std::string token_label(const Tokenizer& tokenizer, int32_t id);

}  // namespace tapeformer
