#include "train/runs/progress_printer.h"

#include <fmt/format.h>

#include <cmath>

#include "train/engine/evaluation.h"
#include "train/models/export_outlook.h"
#include "train/runs/data_size.h"
#include "train/runs/failure_watch.h"
#include "train/runs/verdict.h"
#include "train/tasks/judged_metrics.h"

namespace tapeformer {
namespace {

std::string describe_loss(const FinalScores& scores, const Summary& summary) {
  const TaskMetrics& own = scores.val_metrics;
  if (summary.main_metric == kRewardMetric) {
    return own.contains(kRewardMetric) ? fmt::format("val_reward {:.4f}", own.at(kRewardMetric))
                                       : "val_reward none";
  }
  if (own.contains(kChosenDrop) && own.contains("margin") && own.contains("chosen_log_prob")) {
    return fmt::format("val_accuracy {:.4f}, val_margin {:.4f}, val_chosen_log_prob {:.4f}",
                       own.at("accuracy"), own.at("margin"), own.at("chosen_log_prob"));
  }
  std::string text = fmt::format("val_loss {:.4f}", scores.val_loss.value_or(NAN));
  if (scores.val_metrics.contains(kBitsPerByte))
    text += fmt::format(" ({:.4f} bits per byte)", scores.val_metrics.at(kBitsPerByte));
  if (summary.main_metric == kObjectiveMetric && own.contains(kDivergenceMetric))
    return fmt::format("val_divergence {:.4f}, {}", own.at(kDivergenceMetric), text);
  return text;
}

std::string describe_result(const Summary& summary) {
  std::string text = describe_loss({summary.val_loss, summary.val_metrics}, summary);
  if (summary.scored_share < 1)
    text += fmt::format(" on {:.2g}% of the split", 100 * summary.scored_share);
  if (summary.start_reward) text += fmt::format(", from {:.4f}", *summary.start_reward);
  const bool is_of_pairs = summary.val_metrics.contains(kChosenDrop);
  if (summary.baseline_loss && !is_of_pairs)
    text += fmt::format(", where guessing scores {:.4f}", *summary.baseline_loss);
  const std::string verdict = fmt::format(" ({})", name_of(verdict_of(summary)));
  if (!summary.last) text += verdict;
  if (!summary.main_metric.empty() && summary.main_metric != kRewardMetric && !is_of_pairs)
    text += fmt::format("; val_{} {:.4f}", summary.main_metric,
                        summary.val_metrics.at(summary.main_metric));
  if (summary.best_step) text += fmt::format("; best.ckpt is of step {}", *summary.best_step);
  if (!summary.last) return text;
  return fmt::format("{}, and has those scores. The last step has {}{}", text,
                     describe_loss(*summary.last, summary), verdict);
}

}  // namespace

void ProgressPrinter::started(const RunSetup& run, const std::filesystem::path& folder) {
  first_step_ = run.state.step;
  train_ = &run.config.train;
  is_ramp_ = run.config.is_ramp();
  if (train_->minutes && first_step_ == 0)
    note(fmt::format("about {} steps fit in train.minutes; the count will follow the clock",
                     with_commas(train_->steps)));
  note(format_data_size(data_size(run)));
  since_start_ = {};
  const int64_t all = run.model->parameters().count();
  const int64_t trainable = run.model->parameters().count_trainable();
  note(fmt::format("training {}{} parameters in {} on {}{} thread(s), into {}",
                   trainable < all ? with_commas(trainable) + " of " : "", with_commas(all),
                   name_of(run.trainer->precision()),
                   ranks_ > 1 ? fmt::format("{} ranks of ", ranks_) : "", thread_count(),
                   folder.string()));
  note(export_outlook({run.config, run.task->tokenizer()}).sentence());
  if (constexpr int64_t kLongToScore = 10'000'000;
      run.validation->size() * std::ssize(run.validation->at(0).tokens) > kLongToScore) {
    note(
        "the validation split has over 10 million tokens, and the last step scores them all. A "
        "lower data.validation_fraction is quicker");
  }
}

void ProgressPrinter::stepped(const Metrics& metrics) {
  const double per_step = since_start_.seconds() / static_cast<double>(metrics.step - first_step_);
  const auto reward = metrics.step_metrics.find(kRewardMetric);
  const std::string lead =
      reward != metrics.step_metrics.end() ? fmt::format("reward {:.3f}", reward->second)
      : metrics.step_metrics.contains(kRewardDeviation) ? "reward none"
                                                        : fmt::format("loss {:.3f}", metrics.loss);
  const std::string line =
      fmt::format("step {:>{}}/{}  {}  {} tokens/s  {} left", metrics.step,
                  std::to_string(train_->steps).size(), train_->steps, lead,
                  with_commas(std::llround(metrics.tokens_per_s)),
                  format_duration(per_step * static_cast<double>(train_->steps - metrics.step)));
  if (!metrics.val_loss) return show_status(line);
  note(line + "  " + describe_score(metrics));
}

void ProgressPrinter::ended(const RunResult& result) {
  const Summary& summary = result.summary;
  if (summary.largest_stable_lr) {
    note(fmt::format("the largest stable learning rate is {}{:.3g}",
                     summary.failure ? "" : "at least ", *summary.largest_stable_lr));
    if (summary.was_failing && summary.status == RunStatus::kCompleted)
      note("the run " + ramp_ending(summary));
  } else if (is_ramp_ && summary.status != RunStatus::kInterrupted) {
    note("no stable learning rate was found, as the run " + ramp_ending(summary));
  }
  if (summary.status == RunStatus::kAbandoned) {
    return note(fmt::format(
        "abandoned at step {}: {}. To go on regardless, resume with train.stop_on_failure=false",
        summary.steps, why_abandoned(summary)));
  }
  if (summary.status == RunStatus::kDiverged) {
    return note(
        fmt::format("diverged at step {}: the loss, a gradient or a weight is not finite. No "
                    "checkpoint was replaced. Try a lower optimizer.lr or a longer "
                    "schedule.warmup_steps",
                    summary.steps));
  }
  std::string line = fmt::format("{} at step {} after {}", name_of(summary.status), summary.steps,
                                 format_duration(summary.wall_s));
  if (summary.val_loss) line += ": " + describe_result(summary);
  if (!summary.stop_reason.empty()) {
    note(fmt::format("stopping early: {}. To go on, resume with train.stop_on_failure=false",
                     summary.stop_reason));
  } else if (summary.status == RunStatus::kCompleted && summary.steps < train_->steps) {
    note(fmt::format("stopping early, as train.patience asks: there has been no gain since step {}",
                     summary.best_step.value_or(0)));
  }
  if (const TaskMetrics last = summary.at_last_step().val_metrics;
      last.contains(kChosenDrop) && last.at(kChosenDrop) > kMostChosenDrop) {
    note(fmt::format(
        "by the last step, the chosen answers had lost {:.2f} nats a token, so the model is "
        "unlikely to write them. Lower optimizer.lr, or set objective.sft_weight",
        last.at(kChosenDrop)));
  }
  if (summary.best_step == 0 && summary.fitted_head) {
    note("no step did better than the frozen model with its fitted head, so that is best.ckpt");
  } else if (summary.best_step == 0 && summary.steps > 0) {
    note(
        "no evaluation was better than the one before training, so best.ckpt has the weights of "
        "step 0, and last.ckpt the trained ones. Check the data, or try a lower optimizer.lr");
  }
  note(line + (summary.status == RunStatus::kCompleted ? "" : ". Continue with --resume"));
}

}  // namespace tapeformer
