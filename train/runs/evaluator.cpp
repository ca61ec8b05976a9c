#include "train/runs/evaluator.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "autograd/tape.h"
#include "train/engine/cost.h"
#include "train/engine/evaluation.h"
#include "train/io/progress.h"
#include "train/tasks/judged_metrics.h"
#include "train/tasks/metrics.h"

namespace tapeformer {
namespace {

TaskMetrics values_of(const Score& score) {
  TaskMetrics values;
  for (const auto& [name, metric] : score.metrics) {
    if (name != kRewardMetric || metric.count > 0) values[name] = metric.value();
  }
  return values;
}

// By how much an earlier step must beat the last, which has had the most training at the lowest
// rate, since less is the noise of the validation rows. For a fine-tuned classifier it is the
// standard error of its accuracy. With few rows it is twice the most that this can be.
double lead_of_last_step(const Config& config, const Evaluation& last) {
  const auto rows = static_cast<double>(last.validation.examples);
  if (config.few_rows.below > 0) return 1 / std::sqrt(rows);
  const bool has_classes = config.model.labels.size() > 1 && last.main_metric == "accuracy";
  if (!has_classes || config.init_from.empty()) return 0;
  const double accuracy = last.validation.metrics.at("accuracy").value();
  return std::sqrt(std::max(0.0, accuracy * (1 - accuracy)) / rows);
}

}  // namespace

// Beside a metric, the loss only breaks ties.
double Evaluation::selection_score() const {
  if (main_metric.empty()) return validation.loss.value();
  const RunningMean& metric = validation.metrics.at(main_metric);
  if (main_metric == kRewardMetric && metric.count == 0) return std::numeric_limits<float>::max();
  // A ruined model ranks behind any accuracy.
  if (const auto drop = validation.metrics.find(kChosenDrop);
      drop != validation.metrics.end() && drop->second.value() > kMostChosenDrop)
    return drop->second.value();
  const bool lower_is_better = is_error_rate(main_metric) || main_metric == kObjectiveMetric;
  return 1e-9 * validation.loss.value() + (lower_is_better ? 1 : -1) * metric.value();
}

Metrics Evaluation::added_to(Metrics line) const {
  line.val_loss = validation.loss.value();
  line.val_metrics = values_of(validation);
  line.main_metric = main_metric;
  line.train_metrics = training;
  line.samples = samples;
  return line;
}

// Fine-tuning can make a model worse. So where such a run chooses among its steps, step 0 competes
// even if it is not logged.
void Evaluator::evaluate_the_start() {
  const TrainConfig& train = run_.config.train;
  const bool chooses = train.eval_every > 0 && train.eval_every < train.steps;
  const bool competes = chooses && !run_.config.init_from.empty() && options_.stop_after > 0;
  if (!train.eval_at_start && !competes) return;
  if (train.eval_at_start) sampler_.generate();
  std::optional<Evaluation> result = on_fixed_windows();
  if (!result) return;
  result->samples = sampler_.log();
  if (train.eval_at_start && folder_ != nullptr) folder_->log_score(result->added_to({}));
  note("before training:  " + describe_score(result->added_to({})));
  if (saver_.beats_best(result->selection_score())) saver_.save_start(result->selection_score());
}

// The last step reports the whole split, but competes for best.ckpt on the same windows as the
// others, since an easier or harder sample would otherwise decide.
std::optional<Evaluation> Evaluator::evaluate_now() {
  constexpr double kSecondsWorthASave = 5;
  const TrainConfig& train = run_.config.train;
  RunState& state = run_.state;
  const int64_t all = run_.validation->size();
  const bool one_serves = state.step == train.steps && train.eval_windows >= all;
  sampler_.generate();
  const Stopwatch watch;
  std::optional<Evaluation> result = one_serves ? for_the_summary(all) : on_fixed_windows();
  if (!result) return std::nullopt;
  const double lead = state.step == train.steps ? lead_of_last_step(run_.config, *result) : 0;
  const double score = result->selection_score() - lead;
  const bool is_best = saver_.beats_best(score);
  const bool ends =
      state.step == train.steps || !state.stop_reason.empty() || (!is_best && is_out_of_patience());
  if (ends && !one_serves) {
    const double seconds =
        watch.seconds() * static_cast<double>(all) / static_cast<double>(train.eval_windows);
    if (seconds > kSecondsWorthASave && std::isfinite(score) && !saver_.is_saved())
      saver_.save_last();
    result = for_the_summary(all);
    if (!result) return std::nullopt;
  }
  state.evaluation_due = false;
  if (!std::isfinite(result->validation.loss.value())) return result;
  result->samples = sampler_.log();
  latest_selection_score_ = score;
  if (ends) final_ = result;
  if (is_best) {
    write_error_report(*result, state.step);
    saver_.save_best(score);
  } else {
    saver_.keep_earlier_best();
  }
  return result;
}

bool Evaluator::is_run_over() const {
  return run_.state.step == run_.config.train.steps ||
         (!run_.state.evaluation_due && (is_out_of_patience() || !run_.state.stop_reason.empty()));
}

bool Evaluator::is_out_of_patience() const {
  const TrainConfig& train = run_.config.train;
  return train.patience > 0 && run_.state.is_at_multiple_of(train.eval_every) &&
         run_.state.step - run_.state.best_step >= train.patience * train.eval_every;
}

void Evaluator::write_error_report(const Evaluation& best, int64_t step) const {
  if (folder_ == nullptr) return;
  folder_->write_review(step, run_.task->predicting().error_report(
                                  best.validation, *run_.validation, run_.validation_split));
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
    std::erase_if(result.training,
                  [](const auto& metric) { return class_of_metric(metric.first).has_value(); });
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
