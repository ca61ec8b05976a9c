#pragma once

#include "train/runs/run_setup.h"

namespace tapeformer {

// Makes the run draw its training examples in epochs, and turns train.epochs into train.steps.
void train_in_epochs(RunSetup& run);

// If the run has changed its batch size, makes its epoch go on with the examples not yet seen.
void continue_epoch(RunSetup& run);

}  // namespace tapeformer
