#include "train/tasks/lbfgs.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include "autograd/tape.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

using Flat = std::vector<float>;

double dot(const Flat& a, const Flat& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// a + scale b
Flat plus_scaled(Flat a, double scale, const Flat& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] += static_cast<float>(scale) * b[i];
  return a;
}

struct Trial {
  Flat values, gradient;
  double loss;
};

// One step, and how it changed the gradient.
struct Secant {
  Flat step, change;
  double product;
};

// The gradient times the inverse Hessian that the secants imply.
Flat newton_step(Flat gradient, const std::deque<Secant>& secants) {
  if (secants.empty()) return gradient;
  std::vector<double> shares(secants.size());
  for (size_t i = secants.size(); i-- > 0;) {
    shares[i] = dot(secants[i].step, gradient) / secants[i].product;
    gradient = plus_scaled(std::move(gradient), -shares[i], secants[i].change);
  }
  const Secant& last = secants.back();
  const auto scale = static_cast<float>(last.product / dot(last.change, last.change));
  for (float& value : gradient) value *= scale;
  for (size_t i = 0; i < secants.size(); ++i) {
    const double share = shares[i] - dot(secants[i].change, gradient) / secants[i].product;
    gradient = plus_scaled(std::move(gradient), share, secants[i].step);
  }
  return gradient;
}

}  // namespace

void minimise(const Parameters& parameters, const std::function<Var()>& loss) {
  constexpr int kMostSteps = 300, kMostHalvings = 30;
  constexpr size_t kMostSecants = 8;
  const auto attempt = [&](Flat values) {
    std::ranges::copy(values, parameters.values().mutable_floats().begin());
    parameters.clear_gradients();
    Tape tape;
    const Var result = loss();
    tape.backward(result);
    const std::span<const float> gradient = parameters.gradients().floats();
    return Trial{std::move(values), {gradient.begin(), gradient.end()}, result.value().item()};
  };
  const std::span<const float> start = parameters.values().floats();
  Trial now = attempt({start.begin(), start.end()});
  std::deque<Secant> secants;
  for (int steps = 0; steps < kMostSteps; ++steps) {
    check_for_stop();
    const Flat direction = newton_step(now.gradient, secants);
    const double slope = dot(direction, now.gradient);
    if (!secants.empty() && !(slope > 1e-6 * now.loss)) break;
    Trial next = attempt(plus_scaled(now.values, -1, direction));
    for (int halvings = 1; halvings < kMostHalvings &&
                           !(next.loss <= now.loss - 1e-4 * std::ldexp(slope, 1 - halvings));
         ++halvings)
      next = attempt(plus_scaled(now.values, -std::ldexp(1.0, -halvings), direction));
    if (!(next.loss < now.loss)) break;
    Secant secant{plus_scaled(next.values, -1, now.values),
                  plus_scaled(next.gradient, -1, now.gradient), 0};
    secant.product = dot(secant.step, secant.change);
    if (secant.product > 0) secants.push_back(std::move(secant));
    if (secants.size() > kMostSecants) secants.pop_front();
    now = std::move(next);
  }
  std::ranges::copy(now.values, parameters.values().mutable_floats().begin());
}

}  // namespace tapeformer
