#pragma once

#include <span>
#include <vector>

namespace tapeformer {

// One label of one validation row.
struct Judged {
  float logit = 0;
  bool is_wanted = false;
};

// For each label, the logit above which it should be given, for a high F1. All share one threshold,
// except that a label with enough rows to tell has its own.
std::vector<float> best_thresholds(std::span<const std::vector<Judged>> by_label);

}  // namespace tapeformer
