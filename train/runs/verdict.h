// Whether a run has learnt, judged against the loss of knowing nothing.
#pragma once

#include "train/runs/run_folder.h"

namespace tapeformer {

enum class RunOutcome {
  kTrained,
  kOverfit,
  kStalled,
  kUnjudged,
  kAbandoned,
  kDiverged,
  kFailed,
  kUnfinished
};
const char* name_of(RunOutcome outcome);

// Trained, overfit, stalled or diverged: what the scores of the run's last step say. With no
// baseline loss to compare them with, it is unjudged. An abandoned run has no last step to judge.
RunOutcome verdict_of(const Summary& summary);
// The rule, in a few sentences for a report.
std::string verdict_rule();

}  // namespace tapeformer
