#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tapeformer {
namespace {

// From 0 to 1. Each stretch between revisions would cover all that is left by its own last step.
double progress_of_decay(const ScheduleConfig& schedule, int64_t update, int64_t steps,
                         std::span<const int64_t> revisions) {
  int64_t from = steps_before_decay(schedule, revisions.empty() ? steps : revisions[1]);
  double progress = 0;
  for (;; revisions = revisions.subspan(2)) {
    const bool is_over = !revisions.empty() && revisions[0] < update;
    const int64_t to = is_over ? revisions[0] : update - 1;
    const int64_t end = revisions.empty() ? steps : revisions[1];
    const double share =
        static_cast<double>(to - from) / std::max(1.0, static_cast<double>(end - from));
    progress += (1 - progress) * std::clamp(share, 0.0, 1.0);
    if (!is_over) return progress;
    from = to;
  }
}

}  // namespace

int64_t steps_before_decay(const ScheduleConfig& schedule, int64_t steps) {
  if (schedule.decay == Decay::kConstant || schedule.decay == Decay::kInverseSqrt) return steps;
  const double flat_share = schedule.decay == Decay::kWsd ? 1 - schedule.decay_fraction : 0;
  return std::max<int64_t>(schedule.warmup_steps,
                           std::llround(static_cast<double>(steps) * flat_share));
}

double rate_factor(const ScheduleConfig& schedule, int64_t update, int64_t steps,
                   std::span<const int64_t> revisions) {
  const auto now = static_cast<double>(update);
  const auto warmup = static_cast<double>(schedule.warmup_steps);
  if (now <= warmup) return now / warmup;
  if (schedule.decay == Decay::kConstant) return 1;
  if (schedule.decay == Decay::kInverseSqrt) return std::sqrt(std::max(1.0, warmup) / now);
  const double progress = progress_of_decay(schedule, update, steps, revisions);
  if (schedule.decay == Decay::kRamp) return std::pow(schedule.ramp_factor, progress);
  const double left = schedule.decay == Decay::kCosine
                          ? (1 + std::cos(std::numbers::pi * progress)) / 2
                          : 1 - progress;
  return schedule.final_lr_fraction + (1 - schedule.final_lr_fraction) * left;
}

}  // namespace tapeformer
