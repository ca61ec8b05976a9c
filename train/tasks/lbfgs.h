#pragma once

#include <functional>

#include "autograd/parameters.h"

namespace tapeformer {

// Moves the parameters to the minimum of `loss`, a smooth and convex scalar, by L-BFGS. It stops
// when the loss no longer falls, or after a few hundred steps.
void minimise(const Parameters& parameters, const std::function<Var()>& loss);

}  // namespace tapeformer
