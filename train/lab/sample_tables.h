#pragma once

#include "train/lab/study.h"

namespace tapeformer {

// What the models wrote: as one run went on, or at the end of each arm's first run.
void add_samples(Page& page, const Study& study);

}  // namespace tapeformer
