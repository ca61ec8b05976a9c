#pragma once

#include <string>
#include <vector>

#include "core/tensor.h"

namespace tapeformer {

struct KernelCheck {
  std::string name;
  double error = 0, tolerance = 0;  // relative to the size of the values

  bool passed() const { return error <= tolerance; }
};

// Compares each kernel of the back end in use with a plain function in double precision, and its
// gradients with that function's finite differences.
std::vector<KernelCheck> check_kernels(DType precision);

}  // namespace tapeformer
