#include "train/runs/verdict.h"

#include <array>
#include <cmath>

namespace tapeformer {

const char* name_of(RunOutcome outcome) {
  constexpr std::array kNames = {"trained",  "overfit", "stalled",
                                 "diverged", "failed",  "unfinished"};
  return kNames.at(static_cast<size_t>(outcome));
}

RunOutcome verdict_of(const Summary& summary) {
  const double guessing = summary.frequency_loss.value_or(NAN);
  const auto seen = summary.train_metrics.find("loss");
  const double training_gain = seen != summary.train_metrics.end() ? guessing - seen->second : 0;
  const double validation_gain = guessing - summary.val_loss.value_or(NAN);
  if (training_gain >= guessing / 4 && validation_gain < training_gain / 3)
    return RunOutcome::kOverfit;
  return validation_gain >= 0.1 ? RunOutcome::kTrained : RunOutcome::kStalled;
}

std::string verdict_rule() {
  return "A run is judged against the loss of guessing, with no regard to the input. It has "
         "overfit "
         "if its training loss is at least a quarter below that, and its validation loss has "
         "gained "
         "less than a third as much. Otherwise it has trained if its validation loss is at least "
         "0.1 nat below, and stalled if not.";
}

}  // namespace tapeformer
