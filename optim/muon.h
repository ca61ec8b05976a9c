#pragma once

#include "core/kernels.h"

namespace tapeformer {

// Muon (Jordan et al., 2024): each segment is a matrix, which descends along its Nesterov momentum
// after that has been made nearly orthogonal.
void muon_update(const kernel::Update& update);

}  // namespace tapeformer
