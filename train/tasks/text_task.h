#pragma once

// What the objectives on running text share.

#include "train/tasks/standard_task.h"

namespace tapeformer {

// Cuts running text into windows, and makes an example of each.
class TextTask : public StandardTask {
 public:
  using StandardTask::StandardTask;

  // How many tokens of text make a full example.
  virtual int64_t window() const = 0;
  // From 2 to window() tokens.
  virtual Example from_text(const Ids& text, Random random) const = 0;

 private:
  // How far apart consecutive windows start, so that each token is a target at most once.
  virtual int64_t stride() const { return window(); }
  // Models of blanks train on some short windows, as BERT did, since their prompts will be short.
  virtual bool has_short_windows() const { return true; }

  std::unique_ptr<Dataset> examples_of(const Split& split, Need need) const override;
};

// An objective that hides spans of the text and has the model write them out.
class SpanTask : public TextTask {
 public:
  using TextTask::TextTask;

  Prompt prompt(const Ids& text) const override { return checked_prompt({text, {}}, {}); }
  PredictionInput prediction_input(const std::string& text) const override;
  TextContinuation continuation() const override { return {tokenizer_.tables().special, true}; }
  std::vector<std::vector<Candidate>> fill(const Transformer& model, const std::string& text,
                                           int64_t count) const override;

 private:
  // The prompt for the next blank among `pieces`, given the spans of the blanks before it.
  virtual Prompt blank_prompt(const std::vector<Ids>& pieces,
                              const std::vector<Ids>& spans) const = 0;
  Prompt checked_prompt(const std::vector<Ids>& pieces, const std::vector<Ids>& spans) const;
};

// Each token predicts the next, from the last of the first `prefix` onwards.
Example shifted(const Ids& text, int64_t prefix);
// For an encoder-decoder: the decoder reads the target one place late, after its start token.
Example teacher_forced(const Ids& source, const Ids& target, const SpecialTokens& special);

// count * rate. Halves round to even, as in the reference code of BERT and T5.
int64_t share_of(int64_t count, double rate);
// `total` as a sum of `parts` positive numbers, each such sum being equally likely.
std::vector<int64_t> random_partition(int64_t total, int64_t parts, Random& random);
// Appends `length` tokens of `text` from `begin`, or all of it.
void extend(Ids& ids, const Ids& text, int64_t begin = 0, int64_t length = -1);

}  // namespace tapeformer
