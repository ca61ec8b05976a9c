#include "train/tasks/thresholds.h"

#include <algorithm>
#include <cmath>

namespace tapeformer {
namespace {

// The threshold with the highest F1, halfway between two logits. It is 0 unless that one wins by
// more than a standard error, and `shared` if there are too few wanted cases to tell.
float best_threshold(std::vector<Judged> cases, float shared) {
  constexpr double kFewestWanted = 10;
  std::erase_if(cases, [](const Judged& each) { return !std::isfinite(each.logit); });
  const auto wanted = static_cast<double>(std::ranges::count(cases, true, &Judged::is_wanted));
  if (wanted < kFewestWanted) return shared;
  std::ranges::sort(cases, std::greater(), &Judged::logit);
  double hits = 0, best_f1 = 0, usual_f1 = 0;
  float best = 0;
  for (size_t i = 0; i < cases.size(); ++i) {
    hits += cases[i].is_wanted ? 1 : 0;
    const double f1 = 2 * hits / (wanted + static_cast<double>(i + 1));
    if (cases[i].logit > 0) usual_f1 = f1;
    const float next = i + 1 < cases.size() ? cases[i + 1].logit : cases[i].logit - 1;
    if (next == cases[i].logit || f1 <= best_f1) continue;
    best_f1 = f1;
    best = (cases[i].logit + next) / 2;
  }
  return best_f1 > usual_f1 + 0.5 / std::sqrt(wanted) ? best : 0;
}

}  // namespace

std::vector<float> best_thresholds(std::span<const std::vector<Judged>> by_label) {
  std::vector<Judged> all;
  for (const std::vector<Judged>& cases : by_label)
    all.insert(all.end(), cases.begin(), cases.end());
  const float shared = best_threshold(std::move(all), 0);
  std::vector<float> thresholds;
  for (const std::vector<Judged>& cases : by_label)
    thresholds.push_back(best_threshold(cases, shared));
  return thresholds;
}

}  // namespace tapeformer
