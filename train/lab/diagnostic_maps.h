// A report's section on what went on inside each model.
#pragma once

#include "train/lab/study.h"

namespace tapeformer {

// Adds nothing if no run has diagnostics.
void add_diagnostics(Page& page, const Study& study);

}  // namespace tapeformer
