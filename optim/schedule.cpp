#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tapeformer {

double rate_factor(const ScheduleConfig& schedule, int64_t update, int64_t steps) {
  const auto now = static_cast<double>(update);
  const auto warmup = static_cast<double>(schedule.warmup_steps);
  const auto end = static_cast<double>(steps);
  if (now <= warmup) return now / warmup;
  if (schedule.decay == Decay::kConstant) return 1;
  if (schedule.decay == Decay::kInverseSqrt) return std::sqrt(std::max(1.0, warmup) / now);
  const double start = schedule.decay == Decay::kWsd
                           ? std::max(warmup, std::round(end * (1 - schedule.decay_fraction)))
                           : warmup;
  const double progress = std::clamp((now - 1 - start) / std::max(1.0, end - start), 0.0, 1.0);
  const double left = schedule.decay == Decay::kCosine
                          ? (1 + std::cos(std::numbers::pi * progress)) / 2
                          : 1 - progress;
  return schedule.final_lr_fraction + (1 - schedule.final_lr_fraction) * left;
}

}  // namespace tapeformer
