#pragma once

#include "train/config/config.h"
#include "train/runs/run_folder.h"

namespace tapeformer {

struct RunOptions {
  std::filesystem::path folder;  // if empty: a fresh runs/<name>-<n> or, to resume, the latest
  std::string name = "run";
  bool resume = false;
  int64_t stop_after = INT64_MAX;  // a step; it does not change the schedule
  bool score_after_signal = true;
  Ranks ranks;  // they share each step, and the leader writes the folder
};

struct RunResult {
  std::filesystem::path folder;  // empty on the other ranks
  Summary summary;
  int signal = 0;  // that stopped the run
};

// Trains until the last step, a stop, or a loss or gradient that is not finite.
RunResult train(const Config& config, const RunOptions& options);

}  // namespace tapeformer
