#include "train/runs/summariser.h"

#include <cmath>

#include "autograd/tape.h"
#include "train/data/mixture.h"
#include "train/engine/cost.h"
#include "train/engine/evaluation.h"
#include "train/engine/spikes.h"
#include "train/runs/block_checks.h"
#include "train/tasks/judged_metrics.h"

namespace tapeformer {
namespace {

// The mean over the last tenth of the batches that were logged up to `step`.
double recent_loss(std::vector<Metrics> lines, int64_t step) {
  std::erase_if(lines, [&](const Metrics& line) { return line.step == 0 || line.step > step; });
  RunningMean loss;
  for (size_t i = lines.size() * 9 / 10; i < lines.size(); ++i) loss += {lines[i].loss, 1};
  return lines.empty() ? NAN : loss.value();
}

double metric_or_nan(const TaskMetrics& metrics, const char* name) {
  return metrics.contains(name) ? metrics.at(name) : NAN;
}

// The unit is the deviation within groups, now or at the start, whichever is larger. Where an
// objective logs none, it is the usual change from one logged step to the next.
double reward_gain(const TaskMetrics& now, const std::vector<Metrics>& lines) {
  const TaskMetrics& start = lines.front().val_metrics;
  const double before = metric_or_nan(start, kRewardMetric);
  const double rise = metric_or_nan(now, kRewardMetric) - before;
  if (std::abs(rise) <= 1e-7 * std::abs(before)) return 0;  // it is rounding
  double unit =
      std::fmax(metric_or_nan(start, kRewardDeviation), metric_or_nan(now, kRewardDeviation));
  if (std::isnan(unit)) {
    RunningMean change;
    for (size_t i = 1; i < lines.size(); ++i) {
      const double step = metric_or_nan(lines[i].step_metrics, kRewardMetric) -
                          metric_or_nan(lines[i - 1].step_metrics, kRewardMetric);
      if (!std::isnan(step)) change += {std::abs(step), 1};
    }
    unit = change.value();
  }
  return rise / (unit > 0 ? unit : std::abs(rise));
}

// Adds what a verdict needs, and only the log or the counts can tell.
void add_judged_metrics(Metrics& scores, const Score& validation,
                        const std::vector<Metrics>& lines) {
  if (validation.metrics.contains(kChosenDrop) && validation.metrics.contains("accuracy"))
    scores.val_metrics[kPairCount] = validation.metrics.at("accuracy").count;
  if (lines.empty()) return;
  const Metrics& first = lines.front();
  const auto add = [](TaskMetrics& metrics, const char* name, double value) {
    if (std::isfinite(value)) metrics[name] = value;
  };
  if (scores.main_metric == kRewardMetric && first.step == 0)
    add(scores.val_metrics, kRewardGain, reward_gain(scores.val_metrics, lines));
  if (scores.main_metric != kObjectiveMetric) return;
  const double start =
      first.step == 0 ? metric_or_nan(first.val_metrics, kObjectiveMetric) : first.loss;
  for (TaskMetrics* split : {&scores.val_metrics, &scores.train_metrics})
    add(*split, kObjectiveGain, 1 - metric_or_nan(*split, kObjectiveMetric) / start);
}

// Under data.weights it is each source's own, weighted as val_loss is.
std::optional<double> baseline_of(const RunSetup& run, const Score& score) {
  const auto training = Mixture::parts_of(*run.training);
  const auto validation = Mixture::parts_of(*run.validation);
  if (validation.empty()) return run.task->baseline_loss(*run.training, *run.validation, score);
  double sum = 0;
  for (size_t i = 0; i < validation.size(); ++i) {
    const auto own = run.task->baseline_loss(*training[i].data, *validation[i].data, score);
    if (!own) return std::nullopt;
    sum += validation[i].share * *own;
  }
  return sum;
}

}  // namespace

std::optional<double> training_baseline(const RunSetup& run, const Ranks& ranks) {
  constexpr int64_t kExamples = 1024;
  if (run.config.objective.label_smoothing > 0) return std::nullopt;
  // Only a score tells which loss validates. Its value does not matter.
  Score score = evaluate(*run.model, *run.task, *run.validation,
                         {run.config.train.batch_size, ranks, nullptr, INT32_MAX});
  if (score.metrics.contains(kObjectiveMetric)) return std::nullopt;
  score.examples = std::min(kExamples, run.validation->size());
  return baseline_of(run, score);
}

Summariser::Summariser(const RunSetup& run, RunFolder* folder, const Ranks& ranks,
                       const Stopwatch& since_start)
    : run_(run), folder_(folder), ranks_(ranks), since_start_(since_start) {
  if (folder != nullptr && run.state.step > 0)
    earlier_seconds_ = read_summary(folder->path()).value_or(Summary()).wall_s;
}

void Summariser::write() {
  summary_.steps = run_.state.step;
  summary_.parameters = run_.model->parameters().count();
  summary_.wall_s = earlier_seconds_ + since_start_.seconds();
  summary_.loss_spike_score = spike_score(run_.state.loss_spikes);
  summary_.grad_norm_spike_score = spike_score(run_.state.gradient_spikes);
  if (run_.state.tokens) {
    summary_.tokens = static_cast<double>(*run_.state.tokens);
    summary_.flops = *summary_.tokens * training_flops_per_token(*run_.model);
  }
  if (folder_ != nullptr) folder_->write_summary(summary_);
}

void Summariser::record(const FailureWatch& watch, bool abandoned) {
  if (abandoned) summary_.status = RunStatus::kAbandoned;
  summary_.failure = watch.failure();
  if (!run_.config.is_ramp()) return;
  summary_.largest_stable_lr = watch.largest_stable_rate();
  summary_.was_failing = watch.is_failing();
}

const Summary& Summariser::finish(bool diverged, const Evaluator& evaluator, Saver& saver) {
  if (diverged) summary_.status = RunStatus::kDiverged;
  score(evaluator, saver);
  if (const RunState& state = run_.state; summary_.status == RunStatus::kCompleted) {
    summary_.stop_reason = state.stop_reason;
    if (!state.stop_reason.empty() && state.steps_asking_to_stop == state.step)
      summary_.status = RunStatus::kAbandoned;
  }
  write();
  return summary_;
}

void Summariser::score(const Evaluator& evaluator, Saver& saver) {
  const bool diverged = summary_.status == RunStatus::kDiverged;
  std::optional<Evaluation> last = diverged ? std::nullopt : evaluator.final_evaluation();
  const bool completes = last.has_value();
  const int64_t examples = completes ? run_.validation->size() : evaluator.quick_to_score();
  const int stops_so_far = completes ? ranks_.largest(stop_requests()) : 1;
  const bool has_best = saver.has_best();
  const bool best_is_apart = has_best && (diverged || !saver.is_best_saved_now());
  if (has_best) summary_.best_step = run_.state.best_step;
  if (!completes || best_is_apart) write();  // in case what follows is cut short
  if (examples == 0) return;

  if (!completes && !diverged) {
    check_promises(run_);
    last = evaluator.for_the_summary(examples, stops_so_far);
  }
  std::optional<Evaluation> used = last;
  if (best_is_apart && (diverged || used)) {
    saver.load_best();
    used = evaluator.for_the_summary(examples, stops_so_far);
  }
  if (!used) return;
  if (completes) summary_.status = RunStatus::kCompleted;
  // The fixed windows are a sample. At the end of the run, the whole split has the last word.
  if (completes && run_.state.step == run_.config.train.steps &&
      ranks_.any(last->selection_score() < used->selection_score())) {
    used = last;
    saver.load_last();
    summary_.best_step = run_.state.step;
    saver.save_best(evaluator.latest_selection_score());
  }
  const bool revises = completes && has_best && run_.task->predicting().has_thresholds();
  if (revises) {
    used = with_best_thresholds(evaluator, saver);
    if (!used) {
      summary_.status = RunStatus::kInterrupted;
      return;
    }
  }
  if (folder_ == nullptr) return;
  if (best_is_apart || revises) evaluator.write_error_report(*used, run_.state.best_step);
  add_scores(*used, last);
  if (completes) add_slow_metrics();
}

// A forward pass is a third of a step, so this takes up to two thirds of the time of training, or
// a few percent under a time budget. A stop leaves the summary without them.
void Summariser::add_slow_metrics() try {
  const TrainConfig& train = run_.config.train;
  const int64_t trained = run_.state.step * train.batch_size;
  const Precision exact(DType::kF32);
  Means metrics;
  write();
  run_.task->predicting().add_slow_metrics(*run_.model, *run_.validation,
                                           train.minutes ? trained / 10 : 2 * trained, metrics);
  for (const auto& [name, metric] : metrics) summary_.val_metrics[name] = metric.value();
} catch (const Stopped&) {
  note("stopped before the slow metrics, which `eval` can give");
}

// Training goes on from last.ckpt, so only best.ckpt gets them.
std::optional<Evaluation> Summariser::with_best_thresholds(const Evaluator& evaluator,
                                                           Saver& saver) try {
  run_.task->predicting().choose_thresholds(*run_.model, *run_.validation);
  std::optional<Evaluation> result = evaluator.for_the_summary(run_.validation->size());
  if (result) saver.revise_best();
  return result;
} catch (const Stopped&) {
  return std::nullopt;
}

// `used` is of the weights that the run folder stands for. A run that diverged has no `last`.
void Summariser::add_scores(const Evaluation& used, const std::optional<Evaluation>& last) {
  const FinalScores scores = scores_of(used, summary_.best_step.value_or(run_.state.step));
  summary_.val_loss = scores.val_loss;
  summary_.val_metrics = scores.val_metrics;
  summary_.train_metrics = scores.train_metrics;
  if (!last) {
    summary_.last = FinalScores();
  } else if (last->validation.loss.value() != scores.val_loss) {
    summary_.last = scores_of(*last, run_.state.step);
  }
  summary_.main_metric = used.main_metric;
  summary_.fitted_head = run_.config.train.fit_head_below > 0;
  summary_.scored_share =
      static_cast<double>(used.validation.examples) / static_cast<double>(run_.validation->size());
  summary_.baseline_loss = baseline_of(run_, used.validation);
  // Only there did step 0 score a whole trained model, on the rows that the summary does.
  const bool is_a_tuned_embedder = run_.config.model.is_embedder() &&
                                   !run_.config.init_from.empty() &&
                                   run_.validation->size() <= run_.config.train.eval_windows;
  for (const Metrics& line : read_metrics(folder_->path())) {
    if (line.step == 1) summary_.first_loss = line.loss;
    if (line.step == 0 && is_a_tuned_embedder) summary_.start_loss = line.val_loss;
    if (line.step == 0 && used.main_metric == kRewardMetric &&
        line.val_metrics.contains(kRewardMetric))
      summary_.start_reward = line.val_metrics.at(kRewardMetric);
  }
  if (const TaskKind& kind = *run_.task->setup().kind; !kind.base.empty())
    summary_.loss_of = used.validation.loss_of.empty() ? kind.name : used.validation.loss_of;
  summary_.baseline_accuracy = accuracy_of_guessing(run_.config.model, used.validation);
}

FinalScores Summariser::scores_of(const Evaluation& evaluation, int64_t step) const {
  Metrics metrics = evaluation.added_to({});
  const std::vector<Metrics> lines = read_metrics(folder_->path());
  if (metrics.train_metrics.empty()) metrics.train_metrics["loss"] = recent_loss(lines, step);
  add_judged_metrics(metrics, evaluation.validation, lines);
  return {metrics.val_loss, metrics.val_metrics, metrics.train_metrics};
}

}  // namespace tapeformer
