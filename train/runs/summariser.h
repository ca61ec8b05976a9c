#pragma once

#include "train/io/progress.h"
#include "train/runs/evaluator.h"
#include "train/runs/failure_watch.h"

namespace tapeformer {

// The loss of knowing nothing, if the run's training losses can be held against it. Under MPI every
// rank must call it.
std::optional<double> training_baseline(const RunSetup& run, const Ranks& ranks);

// Makes a run's summary.json. Under MPI every rank makes the same calls.
class Summariser {
 public:
  // `since_start` runs from when this process began to set the run up.
  Summariser(const RunSetup& run, RunFolder* folder, const Ranks& ranks,
             const Stopwatch& since_start);

  // Writes what is known so far, such as the steps and the time.
  void write();

  // Before `finish`, for a run that was watched.
  void record(const FailureWatch& watch, bool abandoned);

  // Scores the last step, and then best.ckpt, whose weights take the place of the model's. So the
  // run must be saved by now. One that has not reached its end scores only a sample, and a further
  // request to stop skips even that.
  const Summary& finish(bool diverged, const Evaluator& evaluator, Saver& saver);

 private:
  void score(const Evaluator& evaluator, Saver& saver);
  std::optional<Evaluation> with_best_thresholds(const Evaluator& evaluator, Saver& saver);
  void add_slow_metrics();
  void add_scores(const Evaluation& used, const std::optional<Evaluation>& last);
  FinalScores scores_of(const Evaluation& evaluation, int64_t step) const;

  const RunSetup& run_;
  RunFolder* folder_;
  const Ranks& ranks_;
  const Stopwatch& since_start_;
  double earlier_seconds_ = 0;  // before the run was resumed
  Summary summary_;
};

}  // namespace tapeformer
