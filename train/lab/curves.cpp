#include "train/lab/curves.h"

#include <algorithm>
#include <limits>

#include "train/tasks/judged_metrics.h"
#include "train/tasks/task.h"

namespace tapeformer {

Points training_loss(const RunRecord& run) {
  Points points;
  for_bins(run.metrics.size(), 300, [&](size_t begin, size_t end) {
    std::vector<double> losses;
    for (size_t i = begin; i < end; ++i) {
      const TaskMetrics& own = run.metrics[i].step_metrics;
      if (own.contains(kRewardDeviation) && !own.contains(kRewardMetric)) continue;  // none scored
      if (run.metrics[i].step > 0) losses.push_back(run.loss_factor * run.metrics[i].loss);
    }
    if (losses.empty()) return;
    points.push_back({static_cast<double>(run.metrics[end - 1].step), spread_of(losses).mean});
  });
  return points;
}

Points validation_loss(const RunRecord& run) {
  Points points;
  for (const Metrics& line : run.metrics) {
    if (line.val_loss)
      points.push_back({static_cast<double>(line.step), run.loss_factor * *line.val_loss});
  }
  return points;
}

Points breakdowns(const Arm& arm) {
  Points points;
  for (const RunRecord& run : arm.runs) {
    if (run.summary && run.summary->status == RunStatus::kDiverged)
      points.push_back(
          {static_cast<double>(run.summary->steps), std::numeric_limits<float>::max()});
  }
  return points;
}

Curve metric_curve(TaskMetrics Metrics::*split, const std::string& name) {
  return [=](const RunRecord& run) {
    Points points;
    for (const Metrics& line : run.metrics) {
      if ((line.*split).contains(name))
        points.push_back({static_cast<double>(line.step), (line.*split).at(name)});
    }
    return points;
  };
}

LineChart::Point banded(double x, const std::vector<double>& values) {
  const double mean = spread_of(values).mean;
  if (values.size() == 1 || !std::isfinite(mean)) return {x, mean};
  return {x, mean, std::ranges::min(values), std::ranges::max(values)};
}

Points over_seeds(const Arm& arm, const Curve& curve) {
  std::map<double, std::vector<double>> by_step;
  for (const RunRecord& run : arm.runs) {
    for (const LineChart::Point& point : curve(run)) by_step[point.x].push_back(point.y);
  }
  Points points;
  for (const auto& [step, values] : by_step) points.push_back(banded(step, values));
  return points;
}

}  // namespace tapeformer
