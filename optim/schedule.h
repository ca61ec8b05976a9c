#pragma once

#include <cstdint>
#include <span>

namespace tapeformer {

enum class Decay {
  kConstant,
  kCosine,
  kLinear,
  kInverseSqrt,  // sqrt(warm-up / update), as in the 2017 paper; it has no final fraction
  kWsd,          // warm-up, stable, then a linear decay over the last `decay_fraction` of the run
  kRamp,         // no decay, but a geometric rise to `ramp_factor`, to find where a run fails
};

struct ScheduleConfig {
  int64_t warmup_steps = 100;
  Decay decay = Decay::kCosine;
  double final_lr_fraction = 0.1;
  double decay_fraction = 0.2;
  double ramp_factor = 1000;
};

// What the learning rate is multiplied by at `update`, counted from 1, in a run of `steps`.
// A decay starts from the peak learning rate, and would reach its final fraction one update after
// the last. So no update has a learning rate of zero.
// If `steps` changed while the rate was falling, `revisions` has a pair for each change: the update
// before it, and the steps until then. The rate goes on from where it was, towards the new end.
double rate_factor(const ScheduleConfig& schedule, int64_t update, int64_t steps,
                   std::span<const int64_t> revisions = {});

// How many of the first updates of a run of `steps` would have the same rate in any longer run.
int64_t steps_before_decay(const ScheduleConfig& schedule, int64_t steps);

}  // namespace tapeformer
