#include "autograd/gradient_check.h"

#include <cmath>

#include "autograd/tape.h"
#include "core/check.h"
#include "core/random.h"

namespace tapeformer {

double gradient_error(const std::function<Var()>& function, const std::vector<Var>& leaves,
                      const GradientCheckOptions& options) {
  Random random(options.seed);
  for (const Var& leaf : leaves) {
    check(leaf.needs_gradient(), "gradient_error: one of the leaves is a constant");
    leaf.clear_gradient();
  }
  Tensor weights;
  {
    Tape tape;
    const Var result = function();
    weights = random.normal(result.shape());
    tape.backward(result, weights);
  }
  const NoTape no_tape;
  const auto weighted_sum = [&] {
    const std::vector<float> values = function().value().to_vector();
    double total = 0;
    for (size_t i = 0; i < values.size(); ++i) total += double{values[i]} * weights.floats()[i];
    return total;
  };
  double misses = 0;
  double sizes = 0;
  for (const Var& leaf : leaves) {
    const Tensor gradient = leaf.gradient() ? leaf.gradient() : Tensor::zeros(leaf.shape());
    const int64_t elements = gradient.elements();
    for (int64_t sample = 0; sample < std::min(elements, options.samples); ++sample) {
      const int64_t i = elements <= options.samples ? sample : random.below(elements);
      const float original = leaf.value().floats()[i];
      const auto at = [&](float value) {
        leaf.value().mutable_floats()[i] = value;
        return weighted_sum();
      };
      const float high = original + options.step;
      const float low = original - options.step;
      const double slope = (at(high) - at(low)) / (double{high} - low);
      leaf.value().mutable_floats()[i] = original;
      misses += std::pow(gradient.floats()[i] - slope, 2);
      sizes += slope * slope;
    }
    leaf.clear_gradient();
  }
  return misses == 0 ? 0 : std::sqrt(misses / sizes);
}

}  // namespace tapeformer
