// The cosines and sines of rotary positions, which every back end takes from the host.
#pragma once

#include <array>
#include <vector>

#include "core/options.h"

namespace tapeformer {

// All that they depend on.
using RopeKey = std::array<double, 7>;
RopeKey rope_key(const RopeOptions& options);

// One row of [cosines | sines].
std::vector<float> rope_angles_at(const RopeOptions& options, int64_t position);

// Rows of [cosines | sines] for at least `positions` positions. They last until this thread's next
// call.
const float* rope_angles(const RopeOptions& options, int64_t positions);

}  // namespace tapeformer
