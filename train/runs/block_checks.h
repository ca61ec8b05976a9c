#pragma once

#include "train/runs/run_setup.h"

namespace tapeformer {

// Refuses a model whose block sees the future or sees padding. A run calls it before its first step
// and at each evaluation, since a leak may open only as the weights learn.
void check_promises(const RunSetup& run);

}  // namespace tapeformer
