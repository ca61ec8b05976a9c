// Whether a run has clearly failed, judged from its training losses as they come.
#pragma once

#include <cmath>
#include <deque>

#include "train/runs/run_folder.h"

namespace tapeformer {

// Its answers depend on the logged lines alone, so a resumed run gets the same ones from its log.
class FailureWatch {
 public:
  // `guessing` is the training loss of knowing nothing. Without it, the run's first losses stand
  // in, and a plateau cannot be told from a model that has nothing more to learn.
  FailureWatch(std::optional<double> guessing, int64_t warmup_steps)
      : guessing_(guessing), finds_plateaus_(guessing), warmup_steps_(warmup_steps) {}

  // Takes the next line of a run that is to have `steps`. The first failure stays.
  void add(const Metrics& line, int64_t steps);

  // For a value outside the lines that is not finite, such as a weight.
  void add_divergence();

  const std::optional<Failure>& failure() const { return failure_; }
  // Whether the lines end in a spike that has not yet lasted long enough to be a failure.
  bool is_failing() const;
  // The learning rate of the last step before the failure began or, with none, of the last step
  // that was sound. Nothing for a run that has not learnt, since it was never sound.
  std::optional<double> largest_stable_rate() const;

 private:
  struct Step {
    int64_t number = 0;
    double loss = 0, rate = 0;
  };

  bool has_learnt() const;
  double median_of_last(int64_t steps) const;
  // Above this, a run that has learnt has lost half of its gain.
  double halfway() const { return (lowest_ + *guessing_) / 2; }
  void judge(double loss, const Step& middle, const Step& newest, int64_t steps);

  std::optional<double> guessing_;
  bool finds_plateaus_;
  int64_t warmup_steps_;
  std::deque<Step> window_;
  double lowest_ = INFINITY;  // of the smoothed losses
  Step sound_;                // the last step that was
  std::optional<Failure> failure_;
};

// The test, in a few sentences for a report.
std::string failure_rule();

// How a ramp ended: its kind of failure, "never failed", that it was failing, or "never learnt"
// with what to change.
std::string ramp_ending(const Summary& summary);

// Such as "from step 212, the loss rose and did not come back".
std::string describe(const Failure& failure);
// That, or else the reason that the objective gave.
std::string why_abandoned(const Summary& summary);

}  // namespace tapeformer
