// A custom op, softplus, and a check of its gradient against finite differences.

#include <cmath>
#include <cstdio>

#include "autograd/gradient_check.h"
#include "autograd/tape.h"
#include "core/random.h"

using namespace tapeformer;

Var softplus(const Var& x) {
  const Tensor input = x.value().to(DType::kF32);
  std::vector<float> y = input.to_vector();
  for (float& value : y) value = std::fmax(value, 0) + std::log1p(std::exp(-std::abs(value)));

  const auto backward = [input](const Gradients& gradients) {
    std::vector<float> dx = gradients.output().to_vector();
    for (size_t i = 0; i < dx.size(); ++i) dx[i] /= 1 + std::exp(-input.floats()[i]);
    gradients.add(0, Tensor::from_floats(input.shape(), dx));
  };
  return apply_op({"softplus", {x}}, Tensor::from_floats(x.shape(), y), backward);
}

int main() {
  const Var x = Var::leaf(Random(1).normal({4, 5}));
  const double error = gradient_error([&] { return softplus(x); }, {x});
  std::printf("relative error of the gradient: %.1e\n", error);
  return error < 2e-3 ? 0 : 1;
}
