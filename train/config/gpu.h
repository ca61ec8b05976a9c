#pragma once

#include "train/config/config.h"

namespace tapeformer {

// Makes the GPU the device in use, and returns what train.precision means there. The first time
// that a GPU, its driver and this build meet, every kernel is checked, and a wrong one is refused
// by name.
DType prepare_gpu(const Config& config);

}  // namespace tapeformer
