// What a study of ramps shows: the largest learning rate that each setting bears.
#pragma once

#include "train/lab/study.h"

namespace tapeformer {

// NaN for a run that has none, or is unfinished.
double largest_stable_rate(const RunRecord& run);
// Whether the run may bear more than that, since the ramp ended before it had failed.
bool is_lower_bound(const RunRecord& run);

// An arm's largest stable rate.
struct RateLimit {
  explicit RateLimit(const Arm& arm);

  // Such as "0.012 ± 0.002", after a ≥ if it is a lower bound.
  std::string text() const;

  Estimate rate;
  bool is_lower_bound = false;  // as it is if any seed's is
  std::string endings;          // such as "2 spike, 1 never failed"
};

std::vector<std::string> ramp_findings(const Study& study);
// A row for each arm: its values, its limit and how its runs ended.
Table ramp_table(const Study& study);
void add_ramp(Page& page, const Study& study);

}  // namespace tapeformer
