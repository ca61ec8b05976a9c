#include "autograd/check/kernel_check.h"

#include <cmath>
#include <numeric>

#include "autograd/check/kernel_references.h"
#include "autograd/tape.h"
#include "core/random.h"

namespace tapeformer {
namespace {

Doubles as_doubles(const Tensor& tensor) {
  const std::vector<float> values = tensor.to_vector();
  return {values.begin(), values.end()};
}

double inner(const Doubles& a, const Doubles& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double largest_error(const KernelReference& reference) {
  Random random = Random(0).fork(reference.name);
  std::vector<Var> inputs;
  inputs.reserve(reference.activations.size());
  for (const Shape& shape : reference.activations)
    inputs.push_back(Var::leaf(random.normal(shape).to(Precision::operands())));
  for (const Shape& shape : reference.weights) inputs.push_back(Var::leaf(random.normal(shape)));
  std::vector<Doubles> values;
  values.reserve(inputs.size());
  for (const Var& input : inputs) values.push_back(as_doubles(input.value()));

  Tape tape;
  const Var result = reference.run(inputs);
  const Doubles actual = as_doubles(result.value());
  const auto formula = [&](const std::vector<Doubles>& at) {
    Doubles all(actual.size());
    for (int64_t i = 0; i < std::ssize(all); ++i) all[i] = reference.formula(at, i);
    return all;
  };
  double largest = 0;
  const auto compare = [&](double got, double wanted, double scale) {
    const double error = std::abs(got - wanted) / (scale + std::abs(wanted));
    largest = std::isnan(error) ? INFINITY : std::max(largest, error);
  };
  const Doubles expected = formula(values);
  const double scale = std::sqrt(inner(expected, expected) / static_cast<double>(expected.size()));
  for (size_t i = 0; i < actual.size(); ++i) compare(actual[i], expected[i], scale);
  if (!result.needs_gradient()) return largest;

  // The slope along a random direction, which every element of a gradient has a part in.
  constexpr double kStep = 1e-6;
  const Tensor seed = random.normal(result.shape()).to(result.value().dtype());
  tape.backward(result, seed);
  for (size_t input = 0; input < inputs.size(); ++input) {
    const Doubles direction = as_doubles(random.normal(inputs[input].shape()));
    const auto moved = [&](double step) {
      std::vector<Doubles> at = values;
      for (size_t i = 0; i < direction.size(); ++i) at[input][i] += step * direction[i];
      return inner(formula(at), as_doubles(seed));
    };
    const Doubles gradient = as_doubles(inputs[input].gradient());
    compare(inner(gradient, direction), (moved(kStep) - moved(-kStep)) / (2 * kStep),
            std::sqrt(inner(gradient, gradient)));
  }
  return largest;
}

}  // namespace

std::vector<KernelCheck> check_kernels(DType precision) {
  const Precision scope(precision);
  const double tolerance = precision == DType::kBF16    ? 5e-2
                           : precision == DType::kInt16 ? 5e-3
                                                        : 1e-4;
  std::vector<KernelCheck> checks;
  for (const KernelReference& reference : kernel_references()) {
    const double error = largest_error(reference);
    checks.push_back({reference.name, error, tolerance});
  }
  return checks;
}

}  // namespace tapeformer
