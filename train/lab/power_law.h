// Fitting loss = floor + scale * compute^-exponent.
#pragma once

#include <cmath>
#include <optional>
#include <vector>

namespace tapeformer {

struct PowerLaw {
  struct Point {
    double compute, loss;
  };

  double operator()(double compute) const { return floor + scale * std::pow(compute, -exponent); }

  double floor = 0, scale = 0, exponent = 0;
  double least_exponent = 0, most_exponent = 0;  // its 95% confidence interval
};

// Least squares on the relative errors. The floor is 0, unless there are five points or more and it
// improves the fit by more than chance would. With under three points there is no fit.
std::optional<PowerLaw> fit_power_law(const std::vector<PowerLaw::Point>& points);

}  // namespace tapeformer
