// What a run has logged, as the points of a line.
#pragma once

#include <functional>

#include "train/lab/plot/figures.h"
#include "train/lab/study.h"

namespace tapeformer {

using Points = std::vector<LineChart::Point>;
using Curve = std::function<Points(const RunRecord&)>;

// Calls visit(begin, end) on at most `most` near-equal runs of [0, count).
template <typename Visit>
void for_bins(size_t count, size_t most, const Visit& visit) {
  const size_t size = (count + most - 1) / most;
  for (size_t begin = 0; begin < count; begin += size) visit(begin, std::min(count, begin + size));
}

Points training_loss(const RunRecord& run);
Points validation_loss(const RunRecord& run);
// A point above any chart, at each step at which a run's values stopped being finite.
Points breakdowns(const Arm& arm);
// A task's metric, on one of the splits.
Curve metric_curve(TaskMetrics Metrics::*split, const std::string& name);

template <typename Line>
Curve curve_of(std::vector<Line> RunRecord::*lines, double Line::*field) {
  return [=](const RunRecord& run) {
    Points points;
    for_bins((run.*lines).size(), 300, [&](size_t begin, size_t /*end*/) {
      points.push_back({static_cast<double>((run.*lines)[begin].step), (run.*lines)[begin].*field});
    });
    return points;
  };
}

// The mean of the values, in a band from the least to the greatest. One NaN makes it a gap.
LineChart::Point banded(double x, const std::vector<double>& values);
Points over_seeds(const Arm& arm, const Curve& curve);

}  // namespace tapeformer
