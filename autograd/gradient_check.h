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

// Checks the tape's gradients against central finite differences, on a randomly weighted sum of
// function()'s result. Each leaf is judged alone, so a small gradient cannot hide behind a large
// one: its error is |tape - differences| / |differences| over its sampled elements, in L2 norm,
// less the differences' own uncertainty. Returns the largest error of any leaf. A correct gradient
// gives about 1e-3 or less, and a wrong one far more.
// The leaves keep their values, and their gradients are cleared.
double gradient_error(const std::function<Var()>& function, const std::vector<Var>& leaves,
                      const GradientCheckOptions& options = {});

}  // namespace tapeformer
