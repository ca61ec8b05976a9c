#pragma once

// What the objectives on rows share.

#include "train/data/row_source.h"
#include "train/tasks/standard_task.h"

namespace tapeformer {

// An objective whose model takes no prompt: it gives labels or vectors, or reads audio.
class RowTask : public StandardTask {
 public:
  using StandardTask::StandardTask;

  PredictionInput prediction_input(const std::string& /*text*/) const override {
    refuse_to_write();
  }
  TextContinuation continuation() const override { refuse_to_write(); }
  std::vector<std::vector<Candidate>> fill(const Transformer& /*model*/,
                                           const std::string& /*text*/,
                                           int64_t /*count*/) const override {
    refuse_to_write();
  }

  // The main metric is the first of "wer", "spearman", "f1" and "accuracy" that there is.
  void finalize_metrics(Score& score) const override;

 protected:
  // A text, or a pair if `second` is given, in its frame and with no target. Where that is longer
  // than `limit`, the longer text loses its end, and the example is `truncated`.
  Example input_of(int64_t limit, Ids first, std::optional<Ids> second = {}) const;
  // The same, less any tokens at its end that a classifier skips.
  Example input_to_classify(int64_t limit, Ids first, std::optional<Ids> second) const;
  // That of a row's text, and its second text if it has one.
  Example input_of_row(int64_t limit, const Row& row, const Tokenizer::Encode& encode) const;
  // For `predict`: the result of each such row's logits.
  std::vector<OrderedJson> classify_rows(
      const Transformer& model, std::span<const Row> rows,
      const std::function<OrderedJson(std::span<const float>)>& result_of) const;
  static void note_truncated(std::span<const Example> examples, const Split& split);
  // The index of the largest logit. A tie is no hit, so it goes against `wanted`.
  static int32_t likeliest_label(std::span<const float> logits, int32_t wanted);

 private:
  [[noreturn]] void refuse_to_write() const;
};

// One that finds a set in each row, of labels or of entities. So it also has the micro means.
class SetTask : public RowTask {
 public:
  using RowTask::RowTask;

  void finalize_metrics(Score& score) const override;
};

// Calls visit(row, its index) on each row. Errors get the row's place.
void for_rows(std::span<const Row> rows, const std::function<void(const Row&, int64_t)>& visit);
inline void for_rows(const Split& split, const std::function<void(const Row&, int64_t)>& visit) {
  for_rows(RowSource::of(split), visit);
}

// Throws an InputError if there are no examples.
std::unique_ptr<Dataset> dataset_of_rows(const Split& split, std::vector<Example> examples,
                                         bool keep_order = false);

// Runs the model on examples in batches of like length, and calls visit(index, its outputs). Where
// the model has no pooling, those of each token follow each other.
using VisitOutputs = std::function<void(size_t, std::span<const float>)>;
void for_outputs(const Transformer& model, const std::vector<Example>& examples,
                 const VisitOutputs& visit);
// The same with a part of a model.
void for_outputs(const std::function<Var(const ModelInput&)>& model,
                 const std::vector<Example>& examples, const VisitOutputs& visit);

std::vector<Example> every_example(const Dataset& data);

// The binary cross-entropy of each logit's sigmoid, against a wanted value from 0 to 1.
Var sigmoid_losses(const Var& logits, const Var& wanted);

// For an error report: the rows with the highest loss. `describe` gives the "label" and what was
// "predicted", or null for a row that is right.
Json worst_mistakes(const Score& score, const Dataset& data, const Split& split,
                    const std::function<Json(const RowResult&, const Example&)>& describe);

// The usual columns.
Column text_column(const DataConfig& data);
Column pair_column(const DataConfig& data, Column::Need need);
Column label_column(const DataConfig& data, Column::Need need);

// Stores the corpus's roles in the config. Those that it had, from init_from, give way.
void adopt_roles(Config& config, const Corpus& corpus);

// A decoder's tokenizer needs an end token, with which other tools pad its batches.
std::vector<std::string> padding_token(const Config& config);

// The loss of guessing each target by how often it is one in training.
double label_baseline_loss(const Dataset& training, const Dataset& validation, int64_t labels,
                           int64_t most);

// Texts that count as the same have one hash, even if they were cropped. A double holds it exactly.
double hash_of_text(const std::string& text);
// Example::value of each example.
std::vector<double> first_values(const Dataset& data, const std::string& name);

}  // namespace tapeformer
