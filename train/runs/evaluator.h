#pragma once

#include "train/runs/run.h"

namespace tapeformer {

// What a run's weights scored.
struct Evaluation {
  Score validation;
  TaskMetrics training;     // "loss" too. On a sample of the training rows; empty for running text
  std::string main_metric;  // if the task has one

  // What chooses best.ckpt, where lower is better: the main metric as an error, or else the loss.
  double selection_score() const;
  // `line`, with these scores.
  Metrics added_to(Metrics line) const;
};

// Scores a run's weights as they are now. Under MPI, every rank must make the same calls. A call
// gives nothing if more than `stops_so_far` requests to stop come.
class Evaluator {
 public:
  Evaluator(const RunSetup& run, const RunOptions& options) : run_(run), options_(options) {}

  // On the train.eval_windows fixed examples, and in the precision of training.
  std::optional<Evaluation> on_fixed_windows() const;
  // On so many examples, and in f32, as `eval` computes.
  std::optional<Evaluation> for_the_summary(int64_t examples, int stops_so_far = 0) const;

  // As many validation examples as two cores score in a few seconds.
  int64_t quick_to_score() const;

 private:
  std::optional<Evaluation> on(int64_t examples, DType precision, int stops_so_far) const;

  const RunSetup& run_;
  const RunOptions& options_;
};

// The accuracy of always naming the commonest label. Nothing unless `score` is a classifier's.
std::optional<double> accuracy_of_guessing(const ModelConfig& model, const Score& score);

}  // namespace tapeformer
