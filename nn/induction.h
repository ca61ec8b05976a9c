#pragma once

#include "autograd/parameters.h"
#include "nn/config.h"

namespace tapeformer {

// For model.induction_init. Edits freshly drawn weights so that head 0 of the first two blocks form
// an induction head (Olsson et al., 2022): having read "A B ... A", the model predicts B. Training
// finds this circuit by itself, but only after a long plateau. The model's shape does not change.
void wire_induction_head(const ModelConfig& config, const Parameters& parameters);

}  // namespace tapeformer
