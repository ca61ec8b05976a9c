#include "train/engine/spikes.h"

#include <algorithm>
#include <cmath>

#include "train/engine/measures.h"

namespace tapeformer {
namespace {

constexpr int64_t kLongestSpikeWindow = 1000, kUntestedSteps = 40;
constexpr double kSpikeDeviations = 7;

}  // namespace

void count_spike(double value, SpikeHistory& history) {
  std::vector<float>& recent = history.recent;
  const auto kept = static_cast<float>(value);
  if (history.steps >= kUntestedSteps) {
    const auto [mean, deviation] = spread_of({recent.begin(), recent.end()});
    const double distance = std::abs(kept - mean);
    if (distance != 0 && !(distance < kSpikeDeviations * deviation)) ++history.spikes;
  }
  ++history.steps;
  recent.push_back(kept);
  const int64_t window =
      std::min<int64_t>({kLongestSpikeWindow, history.steps / 2, std::ssize(recent)});
  recent.erase(recent.begin(), recent.end() - window);
}

std::optional<double> spike_score(const SpikeHistory& history) {
  if (history.steps <= kUntestedSteps) return std::nullopt;
  return 100 * static_cast<double>(history.spikes) /
         static_cast<double>(history.steps - kUntestedSteps);
}

}  // namespace tapeformer
