#pragma once

#include "train/io/progress.h"
#include "train/runs/run.h"

namespace tapeformer {

// Sets the train.steps of a new run that has train.minutes, so that it ends on time. For any other
// run it does nothing. Under MPI, every rank must make the same calls.
//
// The count follows the run's real speed. Until the learning rate starts to fall, no step depends
// on it. Later changes go into train.revisions, so a run of the final config has the same bits.
class Pacer {
 public:
  Pacer(RunSetup& run, const RunOptions& options, const Stopwatch& since_start);

  // Before the first step, from a few trial steps that change no weight.
  void estimate_steps();
  // After each step. Returns whether the count changed.
  bool revise_steps();

 private:
  double time_a_step();
  double time_the_ending() const;
  // The most steps in all that fit the budget, at this speed.
  int64_t affordable_steps(double seconds_each) const;
  int64_t most_steps() const;
  int64_t as_the_leader_has_it(int64_t steps) const;
  void set_steps(int64_t steps);

  RunSetup& run_;
  const RunOptions& options_;
  const Stopwatch& since_start_;
  const bool is_active_;
  double ending_seconds_ = 0;  // the last evaluation, and what follows it
  int64_t most_steps_ = 0;     // more would overfit
  double trial_seconds_ = 0;   // of one trial step
  Stopwatch since_step_1_, since_check_;
};

}  // namespace tapeformer
