#pragma once

#include "train/tasks/kinds.h"

namespace tapeformer {

// What the objectives that have no base share. Its model predicts tokens, and continues a text.
class StandardTask : public Task, public Prompting, public Predicting {
 public:
  explicit StandardTask(const TaskSetup& given)
      : Task(given), config_(setup().config), tokenizer_(tokenizer()), special_(special()) {}

  std::string show(const Example& example) const override;
  void prepare_step(const Transformer& /*model*/, Step& /*step*/) const override {}
  double divisor(std::span<const Example> examples) const override {
    return static_cast<double>(count_targets(examples));
  }
  Loss loss(const Transformer& model, const Batch& batch) const override {
    return token_loss(model, batch, loss_options());
  }
  Score score(const Transformer& model, const Batch& batch) const override {
    return score_tokens(model, batch);
  }
  void finalize_metrics(Score& /*score*/) const override {}
  std::optional<double> baseline_loss(const Dataset& training, const Dataset& validation,
                                      const Score& score) const override;
  // As Task::answer and Task::question, for a task whose base this is. The row has the roles of
  // chat_columns.
  virtual Example lay_out_answer(const Row& row) const;
  virtual Prompt lay_out_question(const Row& row) const;

  const Prompting& prompting() const override { return *this; }
  Prompt prompt(const Ids& text) const override;
  Ids end_tokens() const override { return special_.ends; }
  bool answers() const override { return false; }
  std::string chat_template() const override;
  PredictionInput prediction_input(const std::string& text) const override;

  const Predicting& predicting() const override { return *this; }
  Columns input_columns(const DataConfig& data) const override;
  RowStream open_input(const DataFile& file, const DataConfig& data) const override;
  std::vector<OrderedJson> predict(const Transformer& model, std::span<const Row> rows,
                                   int64_t tokens) const override;
  std::vector<std::vector<Candidate>> fill(const Transformer& model, const std::string& text,
                                           int64_t count) const override;

 protected:
  bool has_two_stacks() const { return config_.model.family == Family::kEncoderDecoder; }
  // Whether each run of targets is a text that starts at its first and ends in an end token.
  virtual bool targets_are_answers() const { return answers() || has_two_stacks(); }
  // The prediction at the last token of a prompt.
  static PredictionInput at_end_of(const Prompt& prompt);

  const Config& config_;
  const Tokenizer& tokenizer_;
  const SpecialTokens& special_;
};

}  // namespace tapeformer
