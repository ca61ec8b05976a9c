#pragma once

#include "train/io/json.h"
#include "train/runs/run_setup.h"

namespace tapeformer {

// How much data a run has, and how often it will read it.
//   tokens, validation_tokens   counts
//   passes                      over the training split, in all the run's steps
//   sources                     under data.weights, the same for each, with its name and share
OrderedJson data_size(const RunSetup& run);

// The same as a line, and a line more for each source. It has no final line break.
std::string format_data_size(const OrderedJson& size);

}  // namespace tapeformer
