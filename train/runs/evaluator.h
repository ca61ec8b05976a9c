#pragma once

#include "train/runs/run.h"
#include "train/runs/sampler.h"
#include "train/runs/saver.h"

namespace tapeformer {

// What a run's weights scored.
struct Evaluation {
  Score validation;
  TaskMetrics training;     // "loss" too. On a sample of the training rows; empty for running text
  std::string main_metric;  // if the task has one
  std::vector<TextSample> samples;

  // What chooses best.ckpt, where lower is better: the main metric as an error, or else the loss.
  double selection_score() const;
  // `line`, with these scores.
  Metrics added_to(Metrics line) const;
};

// Scores a run's weights as they are now, and has the saver keep the best. Under MPI, every rank
// must make the same calls. A call gives nothing if more than `stops_so_far` requests to stop come.
class Evaluator {
 public:
  Evaluator(RunSetup& run, RunFolder* folder, const RunOptions& options, Saver& saver)
      : run_(run),
        folder_(folder),
        options_(options),
        saver_(saver),
        sampler_(run, folder, options.ranks.count) {}

  // Before step 1, where train.eval_at_start or fine-tuning calls for it.
  void evaluate_the_start();
  // After a step. Once it is through, the run has no evaluation_due.
  std::optional<Evaluation> evaluate_now();
  // True at the last step, or after train.patience evaluations with no improvement.
  bool is_run_over() const;

  // That of the weights that the run ends with, on the whole split, once it has been made.
  const std::optional<Evaluation>& final_evaluation() const { return final_; }
  double latest_selection_score() const { return latest_selection_score_; }
  void write_error_report(const Evaluation& best, int64_t step) const;

  // On so many examples, and in f32, as `eval` computes.
  std::optional<Evaluation> for_the_summary(int64_t examples, int stops_so_far = 0) const;

  // As many validation examples as two cores score in a few seconds.
  int64_t quick_to_score() const;

 private:
  bool is_out_of_patience() const;
  // On the train.eval_windows fixed examples, and in the precision of training.
  std::optional<Evaluation> on_fixed_windows() const;
  std::optional<Evaluation> on(int64_t examples, DType precision, int stops_so_far) const;

  RunSetup& run_;
  RunFolder* folder_;
  const RunOptions& options_;
  Saver& saver_;
  Sampler sampler_;
  std::optional<Evaluation> final_;
  double latest_selection_score_ = 0;  // on the fixed windows
};

// The accuracy of always naming the commonest label. Nothing unless `score` is a classifier's.
std::optional<double> accuracy_of_guessing(const ModelConfig& model, const Score& score);

}  // namespace tapeformer
