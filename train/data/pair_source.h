#pragma once

#include "train/data/columns.h"

namespace tapeformer {

// The roles "source" and "target", in that order. `open_pairs` reads them.
Columns pair_columns(const DataConfig& config);

}  // namespace tapeformer
