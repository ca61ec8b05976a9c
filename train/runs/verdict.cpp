#include "train/runs/verdict.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "train/tasks/judged_metrics.h"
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
  const bool beats_its_start = summary.best_step != 0 || summary.fitted_head;
  if (!summary.baseline_loss && summary.start_reward) {
    const double gain = value(last.val_metrics, kRewardGain);
    if (gain < -0.5) return RunOutcome::kDiverged;
    return beats_its_start && gain > 0.2 ? RunOutcome::kTrained : RunOutcome::kStalled;
  }
  if (last.val_metrics.contains(kPairCount) && last.val_metrics.contains(kChosenDrop)) {
    if (last.val_metrics.at(kChosenDrop) > kMostChosenDrop) return RunOutcome::kDiverged;
    // A coin passes 1.64 standard errors once in twenty times.
    const double luck = std::max(0.05, 1.64 * 0.5 / std::sqrt(last.val_metrics.at(kPairCount)));
    if (value(last.val_metrics, "accuracy") >= std::min(1.0, 0.5 + luck))
      return RunOutcome::kTrained;
    return value(last.train_metrics, "accuracy") >= 0.9 ? RunOutcome::kOverfit
                                                        : RunOutcome::kStalled;
  }
  if (!summary.baseline_loss && !summary.loss_of.empty()) return RunOutcome::kUnjudged;
  // Each gain is a share of the loss of guessing, so the loss may have any unit.
  const double guessing = summary.baseline_loss.value_or(NAN);
  const double training_gain = 1 - value(last.train_metrics, "loss") / guessing;
  const double validation_gain = 1 - last.val_loss.value_or(NAN) / guessing;
  if (summary.main_metric == kObjectiveMetric) {
    const double gain = value(last.val_metrics, kObjectiveGain);
    const double seen_gain = value(last.train_metrics, kObjectiveGain);
    if (gain < -1 && validation_gain < 0) return RunOutcome::kDiverged;
    if (seen_gain >= 0.25 && gain < seen_gain / 3) return RunOutcome::kOverfit;
    // A new model gains much from the tokens' frequencies alone.
    const bool has_learnt = gain >= (validation_gain >= 0.1 ? 0.1 : 0.9);
    return beats_its_start && has_learnt ? RunOutcome::kTrained : RunOutcome::kStalled;
  }
  // With a rare class, guessing has a lower loss than label smoothing lets any model reach.
  const double share_of_mistakes =
      (1 - value(last.val_metrics, "accuracy")) / (1 - summary.baseline_accuracy.value_or(NAN));
  if (beats_its_start && share_of_mistakes <= 0.5) return RunOutcome::kTrained;
  // A published embedder is so sure of itself that a useful one can have a higher loss than
  // guessing. One whose vectors collapse also lowers its loss, but is not the best step.
  const bool has_improved = last.val_loss.value_or(NAN) <= 0.95 * summary.start_loss.value_or(NAN);
  if (has_improved && (!summary.last || validation_gain >= 0.1)) return RunOutcome::kTrained;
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
         "not, unless its head was fitted before that. A fine-tuned embedder has also trained if "
         "its validation loss has fallen by a twentieth, and its last step is its best or a tenth "
         "below guessing. A run has diverged if a value is not finite, "
         "or if both losses are over twice that of "
         "guessing and twice its first. A run on rewards has trained if its validation reward has "
         "risen by a fifth of a standard deviation, and diverged if it has fallen by half of one. "
         "A run on preferences has trained if its validation accuracy is clearly above a half, "
         "but diverged if the chosen answers' tokens have become less than half as likely. A "
         "student has trained if its own loss on validation has fallen by a tenth, or by nine "
         "tenths where it does not beat guessing.";
}

}  // namespace tapeformer
