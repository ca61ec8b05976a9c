#pragma once

#include <map>
#include <string>
#include <vector>

#include "autograd/check/kernel_references.h"

namespace tapeformer {

struct KernelCheck {
  struct Array {
    Shape shape;
    std::vector<float> values;
  };

  std::string name;
  double error = 0, tolerance = 0;  // relative to the size of the values
  std::string worst;                // the array with that error
  // input0 and so on, output, expected_output, and after a backward pass, output_gradient and
  // input0_gradient and so on.
  std::map<std::string, Array> arrays;

  bool passed() const { return error <= tolerance; }
};

// Compares a kernel of the back end in use with a plain function in double precision, and its
// gradients with that function's finite differences. Every back end gets the same inputs.
KernelCheck check_kernel(const KernelReference& reference, DType precision);
// The same for each kernel.
std::vector<KernelCheck> check_kernels(DType precision);

}  // namespace tapeformer
