#pragma once

// Sharpness: the largest eigenvalue of H, the Hessian of the loss in the trainable weights.

#include <functional>

#include "optim/optimizer.h"

namespace tapeformer {

// `backward` gives the parameters their gradients, from the same loss each time. They must have
// none before, and end with none, and with every bit of their values as it was. The result is NaN
// if a stop is asked for.
double sharpness(const Parameters& parameters, const std::function<void()>& backward);

// The same for H / (sqrt(v) + eps), where v is the optimizer's second moment. That is the curvature
// which limits Adam's rate. It is NaN for other optimizers.
double adam_sharpness(const Parameters& parameters, const std::function<void()>& backward,
                      const Optimizer& optimizer, const OptimizerConfig& config);

}  // namespace tapeformer
