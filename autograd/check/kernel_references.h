#pragma once

#include <functional>
#include <string>
#include <vector>

#include "autograd/var.h"

namespace tapeformer {

using Doubles = std::vector<double>;

// Some kernels at work, and the textbook's formula for one element of their result.
struct KernelReference {
  std::string name;
  std::vector<Shape> activations, weights;  // random inputs: in the operands' type, and then in f32
  std::function<Var(const std::vector<Var>&)> run;
  std::function<double(const std::vector<Doubles>&, int64_t element)> formula;
};

std::vector<KernelReference> kernel_references();

}  // namespace tapeformer
