#pragma once

#include "train/config/config.h"

namespace tapeformer {

// The FLOPs in a second that a small model trains at, on this config's device, threads and
// precision. It takes about a third of a second to measure.
double training_speed(const Config& config);

}  // namespace tapeformer
