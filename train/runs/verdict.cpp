#include "train/runs/verdict.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "train/tasks/task.h"

namespace tapeformer {

const char* name_of(RunOutcome outcome) {
  constexpr std::array kNames = {"trained",   "overfit",  "stalled", "unjudged",
                                 "abandoned", "diverged", "failed",  "unfinished"};
  return kNames.at(static_cast<size_t>(outcome));
}

RunOutcome verdict_of(const Summary& summary) {
  if (summary.status == RunStatus::kDiverged) return RunOutcome::kDiverged;
  if (summary.status == RunStatus::kAbandoned) return RunOutcome::kAbandoned;
  const FinalScores last = summary.at_last_step();
  const auto value = [](const TaskMetrics& metrics, const char* name) {
    return metrics.contains(name) ? metrics.at(name) : NAN;
  };
  if (!summary.baseline_loss && summary.start_reward) {
    const double start = *summary.start_reward, end = value(last.val_metrics, kRewardMetric);
    const bool has_gained = end - start > 0.05 * std::max(std::abs(start), std::abs(end));
    return has_gained ? RunOutcome::kTrained : RunOutcome::kStalled;
  }
  if (!summary.baseline_loss && !summary.loss_of.empty()) return RunOutcome::kUnjudged;
  // Each gain is a share of the loss of guessing, so the loss may have any unit.
  const double guessing = summary.baseline_loss.value_or(NAN);
  const double training_gain = 1 - value(last.train_metrics, "loss") / guessing;
  const double validation_gain = 1 - last.val_loss.value_or(NAN) / guessing;
  // With a rare class, guessing has a lower loss than label smoothing lets any model reach.
  const double share_of_mistakes =
      (1 - value(last.val_metrics, "accuracy")) / (1 - summary.baseline_accuracy.value_or(NAN));
  const bool beats_its_start = summary.best_step != 0 || summary.fitted_head;
  if (beats_its_start && share_of_mistakes <= 0.5) return RunOutcome::kTrained;
  // An untrained model can be far worse than guessing, and an overfit one far worse on validation.
  const double blown_up = 2 * std::max(summary.first_loss.value_or(INFINITY), guessing);
  if (guessing >= 0 && last.val_loss > blown_up && value(last.train_metrics, "loss") > blown_up)
    return RunOutcome::kDiverged;
  if (training_gain >= 0.25 && validation_gain < training_gain / 3) return RunOutcome::kOverfit;
  return beats_its_start && validation_gain >= 0.1 ? RunOutcome::kTrained : RunOutcome::kStalled;
}

std::string verdict_rule() {
  return "A run's last step is judged against guessing with no regard to the input. It has overfit "
         "if its training loss is at least a quarter below that of guessing, and its validation "
         "loss has gained less than a third as much. Otherwise it has trained if its validation "
         "loss is at least a tenth below, and stalled if not. A classifier that makes at most half "
         "of guessing's mistakes has trained in any case, and a run that never beat its step 0 has "
         "not, unless its head was fitted before that. It has diverged if a value is not finite, "
         "or if both losses are over twice that of "
         "guessing and twice its first. A run on rewards has trained if its validation reward has "
         "risen by over a twentieth.";
}

}  // namespace tapeformer
