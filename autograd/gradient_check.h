#pragma once

#include <functional>
#include <vector>

#include "autograd/var.h"

namespace tapeformer {

struct GradientCheckOptions {
  float step = 1e-2F;    // of the central differences
  int64_t samples = 64;  // elements tried in each leaf
  uint64_t seed = 0;
};

// Compares the tape's gradients of function(), weighted at random and summed, with finite
// differences. Returns |tape - differences| / |differences| over all the sampled elements, in L2
// norm. In f32 a right gradient gives about 1e-3 or less, and a wrong one far more.
// The leaves, which `function` must read, keep their values and lose their gradients.
double gradient_error(const std::function<Var()>& function, const std::vector<Var>& leaves,
                      const GradientCheckOptions& options = {});

}  // namespace tapeformer
