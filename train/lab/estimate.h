// A measure over seeds, and the one rule by which a report tells two of them apart.
#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace tapeformer {

using ValuesBySeed = std::map<int64_t, std::vector<double>>;

struct Estimate {
  // Leaves out what is not finite. Several values of one seed count as their mean.
  static Estimate of(const ValuesBySeed& values);

  // Such as "2.401 ± 0.012", or with three digits each if the mean is small. One seed has no
  // deviation.
  std::string text() const;

  double mean = NAN;
  double deviation = 0;  // the sample standard deviation
  int64_t seeds = 0;
};

// Whether `high` exceeds `low` by more than their two deviations together. With one seed on either
// side, it never does.
bool is_clearly_below(const Estimate& low, const Estimate& high);

// That rule, in a sentence for a report.
std::string spread_rule();

}  // namespace tapeformer
