#pragma once

#include "train/runs/run_setup.h"

namespace tapeformer {

// Makes the run draw its training examples in epochs, and turns train.epochs into train.steps.
void train_in_epochs(RunSetup& run);

}  // namespace tapeformer
