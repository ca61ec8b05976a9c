#pragma once

#include "train/runs/run_folder.h"
#include "train/runs/run_setup.h"

namespace tapeformer {

// The run in `folder`, from its newest checkpoint that is whole, or from step 0 if it has none.
// Each difference between `config` and the saved one is reported and applied, or refused.
RunSetup resume_run(const Request& config, const RunFolder& folder, const Corpus* corpus,
                    int ranks);

}  // namespace tapeformer
