#pragma once

#include "train/lab/study.h"

namespace tapeformer {

// The page for one run, for several, or for a sweep.
Page report_page(const std::string& title, const Study& study);

}  // namespace tapeformer
