#include "autograd/check/kernel_check.h"

#include <cmath>
#include <numeric>

#include "autograd/tape.h"
#include "core/random.h"

namespace tapeformer {
namespace {

double inner(const Doubles& a, const Doubles& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

KernelCheck check_kernel(const KernelReference& reference, DType precision) {
  const Precision scope(precision);
  KernelCheck outcome{.name = reference.name,
                      .tolerance = precision == DType::kBF16    ? 5e-2
                                   : precision == DType::kInt16 ? 5e-3
                                                                : 1e-4};
  const auto keep = [&](const std::string& name, const Tensor& tensor) {
    const std::vector<float> kept = tensor.to_vector();
    outcome.arrays[name] = {tensor.shape(), kept};
    return Doubles(kept.begin(), kept.end());
  };
  Random random = Random(0).fork(reference.name);
  std::vector<Var> inputs;
  inputs.reserve(reference.activations.size());
  for (const Shape& shape : reference.activations)
    inputs.push_back(Var::leaf(random.normal(shape).to(Precision::operands())));
  for (const Shape& shape : reference.weights) inputs.push_back(Var::leaf(random.normal(shape)));
  std::vector<Doubles> values;
  values.reserve(inputs.size());
  for (const Var& input : inputs)
    values.push_back(keep("input" + std::to_string(values.size()), input.value()));

  Tape tape;
  const Var result = reference.run(inputs);
  const Doubles actual = keep("output", result.value());
  const auto formula = [&](const std::vector<Doubles>& at) {
    Doubles all(actual.size());
    for (int64_t i = 0; i < std::ssize(all); ++i) all[i] = reference.formula(at, i);
    return all;
  };
  const auto compare = [&](const std::string& array, double got, double wanted, double scale) {
    const double error = std::abs(got - wanted) / (scale + std::abs(wanted));
    if (error <= outcome.error || std::isinf(outcome.error)) return;
    outcome.error = std::isnan(error) ? INFINITY : error;
    outcome.worst = array;
  };
  const Doubles expected = formula(values);
  outcome.arrays["expected_output"] = {result.shape(), {expected.begin(), expected.end()}};
  const double scale = std::sqrt(inner(expected, expected) / static_cast<double>(expected.size()));
  for (size_t i = 0; i < actual.size(); ++i) compare("output", actual[i], expected[i], scale);
  if (!result.needs_gradient()) return outcome;

  // The slope along a random direction, which every element of a gradient has a part in.
  constexpr double kStep = 1e-6;
  const Tensor seed = random.normal(result.shape()).to(result.value().dtype());
  const Doubles upstream = keep("output_gradient", seed);
  tape.backward(result, seed);
  for (size_t input = 0; input < inputs.size(); ++input) {
    const std::vector<float> drawn = random.normal(inputs[input].shape()).to_vector();
    const Doubles direction(drawn.begin(), drawn.end());
    const auto moved = [&](double step) {
      std::vector<Doubles> at = values;
      for (size_t i = 0; i < direction.size(); ++i) at[input][i] += step * direction[i];
      return inner(formula(at), upstream);
    };
    const std::string name = "input" + std::to_string(input) + "_gradient";
    const Doubles gradient = keep(name, inputs[input].gradient());
    compare(name, inner(gradient, direction), (moved(kStep) - moved(-kStep)) / (2 * kStep),
            std::sqrt(inner(gradient, gradient)));
  }
  return outcome;
}

std::vector<KernelCheck> check_kernels(DType precision) {
  std::vector<KernelCheck> checks;
  for (const KernelReference& reference : kernel_references())
    checks.push_back(check_kernel(reference, precision));
  return checks;
}

}  // namespace tapeformer
