#pragma once

#include "train/runs/run_setup.h"

namespace tapeformer {

// Refuses a model whose block sees the future, padding or other rows. A run calls it before its
// first step and at each evaluation, since a leak may open only as the weights learn.
void check_promises(const RunSetup& run);

// Refuses a block that could not be saved whole, or recomputed. The weights have no part in that,
// so a run calls it once, as it starts or resumes.
void check_block_design(const RunSetup& run);

}  // namespace tapeformer
