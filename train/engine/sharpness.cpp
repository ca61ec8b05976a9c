#include "train/engine/sharpness.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/random.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

using FlatVector = std::vector<float>;  // laid out like the gradients

double inner_product(const FlatVector& a, const FlatVector& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += double{a[i]} * b[i];
  return sum;
}

// Multiplies by S H S, where S is a diagonal of scales. It needs no second derivative, since
// H p = (g(w + e p) - g(w - e p)) / 2e for a small e.
class HessianProduct {
 public:
  HessianProduct(const Parameters& parameters, const std::function<void()>& backward,
                 FlatVector scales)
      : parameters_(parameters),
        backward_(backward),
        scales_(std::move(scales)),
        weights_(parameters.values().view(0, {parameters.trainable_size()})),
        saved_(weights_.to_vector()) {}

  ~HessianProduct() {
    std::ranges::copy(saved_, weights_.mutable_floats().begin());
    parameters_.clear_gradients();
  }
  HessianProduct(const HessianProduct&) = delete;
  HessianProduct& operator=(const HessianProduct&) = delete;

  FlatVector operator()(const FlatVector& p) const {
    // How far the weights move: little beside the loss's bends, and much beside f32's rounding.
    constexpr double kDistance = 1e-3;
    double squares = 0;
    for (size_t i = 0; i < p.size(); ++i) squares += std::pow(double{scales_[i]} * p[i], 2);
    FlatVector product(p.size());
    if (squares == 0) return product;
    const auto e = static_cast<float>(kDistance / std::sqrt(squares));
    for (const float sign : {1.0F, -1.0F}) {
      const std::span<float> weights = weights_.mutable_floats();
      for (size_t i = 0; i < p.size(); ++i) weights[i] = saved_[i] + sign * e * scales_[i] * p[i];
      parameters_.clear_gradients();
      backward_();
      const std::span<const float> gradients = parameters_.gradients().floats();
      for (size_t i = 0; i < p.size(); ++i) product[i] += sign * gradients[i];
    }
    for (size_t i = 0; i < p.size(); ++i) product[i] *= scales_[i] / (2 * e);
    return product;
  }

  size_t size() const { return saved_.size(); }

 private:
  const Parameters& parameters_;
  const std::function<void()>& backward_;
  FlatVector scales_;
  Tensor weights_;
  FlatVector saved_;
};

// Of a symmetric tridiagonal matrix, by bisection. beside[i] joins rows i - 1 and i. A number x is
// above every eigenvalue just if all the pivots of x I - T are positive.
double largest_tridiagonal_eigenvalue(const std::vector<double>& diagonal,
                                      const std::vector<double>& beside) {
  double low = std::ranges::max(diagonal), high = low + 2 * std::ranges::max(beside);
  for (int round = 0; round < 60; ++round) {
    const double x = (low + high) / 2;
    double pivot = 1;
    for (size_t i = 0; i < diagonal.size() && pivot > 0; ++i)
      pivot = x - diagonal[i] - beside[i] * beside[i] / pivot;
    (pivot > 0 ? high : low) = x;
  }
  return high;
}

// Lanczos's form of power iteration. From the same products it converges sooner, and it finds the
// largest eigenvalue even where a negative one is larger in size, as is common early in training.
double largest_eigenvalue(const HessianProduct& multiply) {
  constexpr size_t kFewestRounds = 12, kMostRounds = 30;
  constexpr double kSettled = 1e-3;  // the most that three rounds may add, as a share
  FlatVector current(multiply.size()), previous(multiply.size());
  Random random = Random(0).fork("sharpness");
  const float unit = 1 / std::sqrt(static_cast<float>(current.size()));
  for (float& x : current) x = random.bits() % 2 == 0 ? unit : -unit;

  std::vector<double> diagonal, beside = {0}, estimates;
  while (stop_requests() == 0) {
    FlatVector next = multiply(current);
    diagonal.push_back(inner_product(next, current));
    for (size_t i = 0; i < next.size(); ++i)
      next[i] -= static_cast<float>(diagonal.back() * current[i] + beside.back() * previous[i]);
    const double length = std::sqrt(inner_product(next, next));
    if (!std::isfinite(length)) break;
    const double now = estimates.emplace_back(largest_tridiagonal_eigenvalue(diagonal, beside));
    const size_t rounds = estimates.size();
    const bool has_settled =
        rounds >= kFewestRounds && now - estimates[rounds - 4] <= kSettled * std::abs(now);
    if (has_settled || rounds == kMostRounds || length == 0) return now;
    beside.push_back(length);
    for (float& x : next) x = static_cast<float>(x / length);
    previous = std::exchange(current, std::move(next));
  }
  return NAN;
}

}  // namespace

double sharpness(const Parameters& parameters, const std::function<void()>& backward) {
  return largest_eigenvalue({parameters, backward, FlatVector(parameters.trainable_size(), 1)});
}

// For a diagonal D, H / D has the eigenvalues of S H S with S = 1 / sqrt(D), which is symmetric.
double adam_sharpness(const Parameters& parameters, const std::function<void()>& backward,
                      const Optimizer& optimizer, const OptimizerConfig& config) {
  if (config.name != OptimizerKind::kAdam && config.name != OptimizerKind::kAdamW) return NAN;
  const double share = 1 - std::pow(config.betas[1], static_cast<double>(optimizer.steps()));
  FlatVector scales = optimizer.moments().back().to_vector();
  // A weight that has never had a gradient has not moved, and is left out.
  for (float& v : scales)
    v = v == 0 ? 0 : static_cast<float>(1 / std::sqrt(std::sqrt(v / share) + config.eps));
  return largest_eigenvalue({parameters, backward, std::move(scales)});
}

}  // namespace tapeformer
