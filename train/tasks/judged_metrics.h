// The metrics by which post-training is judged, where the validation loss would mislead.
#pragma once

#include <numbers>

namespace tapeformer {

// The nats that a token of the chosen answers has lost since before training, on average.
constexpr const char* kChosenDrop = "chosen_drop";
// Beyond this, each is less than half as likely as it was, and the model counts as ruined.
constexpr double kMostChosenDrop = std::numbers::ln2;
constexpr const char* kDivergenceMetric = "divergence";
constexpr const char* kRewardDeviation = "reward_std";

// Only a run's summary has these.
constexpr const char* kPairCount = "pairs";
// The rise of the reward since before training, in standard deviations of the reward.
constexpr const char* kRewardGain = "reward_gain";
// The share of an objective's own loss that training has removed.
constexpr const char* kObjectiveGain = "objective_gain";

}  // namespace tapeformer
