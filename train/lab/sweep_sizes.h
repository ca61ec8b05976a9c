// Giving all the models of a sweep one size, whatever their depth and design.
#pragma once

#include "train/lab/sweep_file.h"

namespace tapeformer {

// Sets each cell's model.width, and then its model.ffn_width, so that it has about plan.parameters.
// Throws an InputError if a cell cannot come within 3%.
void give_equal_parameters(SweepPlan& plan);

}  // namespace tapeformer
