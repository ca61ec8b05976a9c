#include "train/runs/evaluator.h"

#include <algorithm>

#include "autograd/tape.h"
#include "train/engine/cost.h"
#include "train/engine/evaluation.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

TaskMetrics values_of(const Score& score) {
  TaskMetrics values;
  for (const auto& [name, metric] : score.metrics) values[name] = metric.value();
  return values;
}

}  // namespace

// Beside a metric, the loss only breaks ties.
double Evaluation::selection_score() const {
  if (main_metric.empty()) return validation.loss.value();
  return 1e-9 * validation.loss.value() +
         (is_error_rate(main_metric) ? 1 : -1) * validation.metrics.at(main_metric).value();
}

Metrics Evaluation::added_to(Metrics line) const {
  line.val_loss = validation.loss.value();
  line.val_metrics = values_of(validation);
  line.main_metric = main_metric;
  line.train_metrics = training;
  return line;
}

std::optional<Evaluation> Evaluator::on_fixed_windows() const {
  return on(run_.config.train.eval_windows, run_.trainer->precision(), 0);
}

std::optional<Evaluation> Evaluator::for_the_summary(int64_t examples, int stops_so_far) const {
  return on(examples, DType::kF32, stops_so_far);
}

int64_t Evaluator::quick_to_score() const {
  constexpr double kMostFlops = 3e11;
  constexpr double kMostTokens = 250'000;
  const double tokens =
      std::min(kMostTokens, 3 * kMostFlops / training_flops_per_token(*run_.model));
  const Example typical = run_.validation->at((run_.validation->size() - 1) / 2);
  const auto each = static_cast<double>(std::ssize(typical.tokens) + source_length(typical));
  return std::min(run_.validation->size(), static_cast<int64_t>(tokens / each));
}

std::optional<Evaluation> Evaluator::on(int64_t examples, DType precision, int stops_so_far) const
    try {
  constexpr int64_t kTrainingRows = 256;
  const Precision in_use(precision);
  const auto score = [&](const Dataset& data, int64_t most) {
    return evaluate(*run_.model, *run_.task, data,
                    {most, options_.ranks, options_.hooks, stops_so_far});
  };
  Evaluation result;
  result.validation = score(*run_.validation, examples);
  // Rows come again in each epoch, and so can be memorised. Running text is judged by its logged
  // loss, unless that is an objective's own, which does not compare with val_loss.
  const bool is_final = examples >= run_.validation->size();
  if (run_.training->length(0) > 0 ||
      (is_final && result.validation.metrics.contains(kObjectiveMetric))) {
    const Score seen =
        score(*run_.training, std::min(run_.config.train.eval_windows, kTrainingRows));
    result.training = values_of(seen);
    result.training["loss"] = seen.loss.value();
  }
  result.main_metric = result.validation.main_metric;
  return result;
} catch (const Stopped&) {
  return std::nullopt;
}

std::optional<double> accuracy_of_guessing(const ModelConfig& model, const Score& score) {
  if (model.labels.size() < 2 || score.outcomes.empty()) return std::nullopt;
  std::map<float, int64_t> counts;
  int64_t most = 0;
  for (const RowResult& outcome : score.outcomes) most = std::max(most, ++counts[outcome.wanted]);
  return static_cast<double>(most) / static_cast<double>(score.outcomes.size());
}

}  // namespace tapeformer
