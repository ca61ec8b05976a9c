#include "train/lab/estimate.h"

#include <fmt/format.h>

#include "train/engine/measures.h"

namespace tapeformer {

Estimate Estimate::of(const ValuesBySeed& values) {
  std::vector<double> means;
  for (auto [seed, own] : values) {
    std::erase_if(own, [](double value) { return !std::isfinite(value); });
    if (!own.empty()) means.push_back(spread_of(own).mean);
  }
  if (means.empty()) return {};
  const Spread spread = spread_of(means);
  return {spread.mean, spread.deviation, std::ssize(means)};
}

std::string Estimate::text() const {
  if (seeds == 0) return "none";
  const auto format = [&](double value) {
    return std::abs(mean) < 0.1 ? fmt::format("{:.3g}", value) : fmt::format("{:.3f}", value);
  };
  return seeds == 1 ? format(mean) : format(mean) + " ± " + format(deviation);
}

bool is_clearly_below(const Estimate& low, const Estimate& high) {
  return low.seeds > 1 && high.seeds > 1 && high.mean - low.mean > low.deviation + high.deviation;
}

std::string spread_rule() {
  return "A difference is claimed only where it exceeds the spread of the seeds, which is the sum "
         "of the two settings' standard deviations.";
}

}  // namespace tapeformer
