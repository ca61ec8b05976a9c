#include "train/lab/power_law.h"

#include <algorithm>
#include <array>

namespace tapeformer {
namespace {

struct TrialLaw {
  PowerLaw law;
  double squares = 0;  // of the relative errors
};

// At a given exponent, the other two numbers follow by linear least squares.
TrialLaw law_at(double exponent, bool with_floor, const std::vector<PowerLaw::Point>& points) {
  const double unit = points[0].compute;  // keeps the powers near 1
  double uu = 0, uv = 0, vv = 0, u1 = 0, v1 = 0;
  for (const auto& [compute, loss] : points) {
    const double u = std::pow(compute / unit, -exponent) / loss, v = 1 / loss;
    uu += u * u;
    uv += u * v;
    vv += v * v;
    u1 += u;
    v1 += v;
  }
  const double floor = with_floor ? std::max(0.0, (uu * v1 - uv * u1) / (uu * vv - uv * uv)) : 0;
  TrialLaw trial{{floor, (u1 - floor * uv) / uu * std::pow(unit, exponent), exponent}};
  for (const auto& [compute, loss] : points)
    trial.squares += std::pow(trial.law(compute) / loss - 1, 2);
  return trial;
}

// With `freedom` points to spare, the sum of squares exceeds its least by this factor once in 20
// times. It comes from Student's t.
double chance_factor(size_t freedom) {
  constexpr std::array kFirst = {12.706, 4.303, 3.182, 2.776, 2.571};
  const auto n = static_cast<double>(freedom);
  const double t =
      freedom <= kFirst.size() ? kFirst.at(freedom - 1) : 1.96 + 2.37 / n + 3.3 / (n * n);
  return 1 + t * t / n;
}

// Tries every exponent. The interval holds those that fit as well as the best, but for chance.
TrialLaw best_law(bool with_floor, const std::vector<PowerLaw::Point>& points) {
  constexpr int kTrials = 20'000;
  constexpr double kLargestExponent = 2;
  std::vector<TrialLaw> trials;
  for (int i = 1; i <= kTrials; ++i)
    trials.push_back(law_at(kLargestExponent * i / kTrials, with_floor, points));
  TrialLaw best = *std::ranges::min_element(trials, {}, &TrialLaw::squares);
  const double bound = best.squares * chance_factor(points.size() - (with_floor ? 3 : 2));
  std::erase_if(trials, [&](const TrialLaw& trial) { return trial.squares > bound; });
  best.law.least_exponent = trials.front().law.exponent;
  best.law.most_exponent = trials.back().law.exponent;
  return best;
}

}  // namespace

std::optional<PowerLaw> fit_power_law(const std::vector<PowerLaw::Point>& points) {
  if (points.size() < 3) return std::nullopt;
  const TrialLaw plain = best_law(false, points);
  if (points.size() < 5) return plain.law;
  const TrialLaw floored = best_law(true, points);
  return (plain.squares > floored.squares * chance_factor(points.size() - 3) ? floored : plain).law;
}

}  // namespace tapeformer
