#pragma once

// The spike score of OLMo 2: the percentage of steps whose value lies 7 standard deviations or more
// from the mean of the 1,000 before it. So that short runs have one too, the window is at most the
// later half of the steps so far, and testing starts once that is 20 steps.

#include "train/formats/checkpoint.h"

namespace tapeformer {

// Takes one step's value. One that is not finite is a spike.
void count_spike(double value, SpikeHistory& history);

// Nothing until a step has been tested.
std::optional<double> spike_score(const SpikeHistory& history);

}  // namespace tapeformer
