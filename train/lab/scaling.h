// Loss against compute, for a study over models of several sizes.
#pragma once

#include "train/lab/power_law.h"
#include "train/lab/study.h"

namespace tapeformer {

class Scaling {
 public:
  explicit Scaling(const Study& study);

  // These give and add nothing unless the largest model is at least twice the size of the smallest.
  const std::optional<PowerLaw>& law() const { return law_; }
  std::string finding() const;
  void add_to(Page& page) const;

 private:
  std::string loss_label_;
  std::map<int64_t, std::vector<PowerLaw::Point>> by_size_;  // a point for each arm that has one
  std::vector<PowerLaw::Point>
      best_;  // those that nothing beats with about as much compute, or less
  std::optional<PowerLaw> law_;
  Estimate first_, last_;  // the losses at the two ends of `best_`
};

}  // namespace tapeformer
