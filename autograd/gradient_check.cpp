#include "autograd/gradient_check.h"

#include <cmath>

#include "autograd/tape.h"
#include "core/check.h"
#include "core/random.h"

namespace tapeformer {
namespace {

// Finite differences of the weighted sum of function(), along one element of a leaf.
class Differences {
 public:
  struct Estimate {
    double slope;
    double bend;      // half the gap between the forward and the backward difference
    double rounding;  // how much of the slope may be f32 rounding
  };

  Differences(const std::function<Var()>& function, Tensor weights)
      : function_(function), weights_(std::move(weights)), centre_(function().value().to_vector()) {
    for (const float value : centre_) typical_ += double{value} * value;
    typical_ = std::sqrt(typical_ / static_cast<double>(centre_.size()));
  }

  Estimate at(const Var& leaf, int64_t element, float step) const {
    constexpr double kRounding = 8 * 0x1p-23;  // a few units in the last place
    const auto results_at = [&](float value) {
      leaf.value().mutable_floats()[element] = value;
      return function_().value().to_vector();
    };
    const float original = leaf.value().floats()[element];
    const float high = original + step;
    const float low = original - step;
    const std::vector<float> above = results_at(high);
    const std::vector<float> below = results_at(low);
    leaf.value().mutable_floats()[element] = original;

    double rise = 0, curve = 0, moved = 0, all = 0;
    for (size_t i = 0; i < centre_.size(); ++i) {
      const double weight = weights_.floats()[i];
      rise += weight * (double{above[i]} - below[i]);
      curve += weight * (double{above[i]} + below[i] - 2.0 * centre_[i]);
      all += weight * weight;
      if (above[i] != below[i]) moved += weight * weight;
    }
    const double run = double{high} - low;
    return {rise / run, curve / run,
            kRounding * typical_ * std::sqrt(moved > 0 ? moved : all) / run};
  }

 private:
  const std::function<Var()>& function_;
  Tensor weights_;
  std::vector<float> centre_;
  double typical_ = 0;  // the results' RMS
};

}  // namespace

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
  const Differences differences(function, weights);
  double worst = 0;
  for (const Var& leaf : leaves) {
    const Tensor gradient = leaf.gradient() ? leaf.gradient() : Tensor::zeros(leaf.shape());
    const int64_t elements = gradient.elements();
    double miss = 0, size = 0;
    for (int64_t sample = 0; sample < std::min(elements, options.samples); ++sample) {
      const int64_t i = elements <= options.samples ? sample : random.below(elements);
      const Differences::Estimate whole = differences.at(leaf, i, options.step);
      const double gap = gradient.floats()[i] - whole.slope;
      double doubt = whole.rounding;
      // Where the function is smooth, half the step gives the same slope and half the bend. Across
      // a corner, such as ReLU's, it does not, and the difference is no measure of the gradient.
      if (std::abs(gap) > doubt) {
        const Differences::Estimate half = differences.at(leaf, i, options.step / 2);
        doubt += std::abs(whole.slope - half.slope) + std::abs(whole.bend - 2 * half.bend);
      }
      miss = std::hypot(miss, std::abs(gap) <= doubt ? 0 : std::abs(gap) - doubt);
      size = std::hypot(size, whole.slope);
    }
    leaf.clear_gradient();
    const double error = miss == 0 ? 0 : miss / size;
    if (std::isnan(error) || error > worst) worst = error;
  }
  return worst;
}

}  // namespace tapeformer
