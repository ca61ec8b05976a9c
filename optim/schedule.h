#pragma once

#include <cstdint>

namespace tapeformer {

enum class Decay {
  kConstant,
  kCosine,
  kLinear,
  kInverseSqrt,  // sqrt(warm-up / update), as in the 2017 paper; it has no final fraction
  kWsd,          // warm-up, stable, then a linear decay over the last `decay_fraction` of the run
};

struct ScheduleConfig {
  int64_t warmup_steps = 100;
  Decay decay = Decay::kCosine;
  double final_lr_fraction = 0.1;
  double decay_fraction = 0.2;
};

// What the learning rate is multiplied by at `update`, counted from 1, in a run of `steps`.
// A decay starts from the peak learning rate, and would reach its final fraction one update after
// the last. So no update has a learning rate of zero.
double rate_factor(const ScheduleConfig& schedule, int64_t update, int64_t steps);

}  // namespace tapeformer
