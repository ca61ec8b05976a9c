#pragma once

// The training loop. It prints nothing and handles no signal: messages and the request to stop go
// through the thread's Listener, and everything else to the observers.

#include "train/runs/run_folder.h"
#include "train/runs/run_setup.h"

namespace tapeformer {

struct RunResult {
  std::filesystem::path folder;  // empty on the other ranks
  Summary summary;
};

// Follows a run. Under MPI, only the leader's are called.
class RunObserver {
 public:
  virtual ~RunObserver() = default;

  virtual void started(const RunSetup& /*run*/, const std::filesystem::path& /*folder*/) {}
  virtual void stepped(const Metrics& /*metrics*/) {}
  // After the last save, and while the folder is still locked.
  virtual void ended(const RunResult& /*result*/) {}
};

struct RunOptions {
  std::filesystem::path folder;  // if empty: a fresh runs/<name>-<n> or, to resume, the latest
  std::string name = "run";
  bool resume = false;
  int64_t stop_after = INT64_MAX;  // a step; it does not change the schedule
  Ranks ranks;                     // they share each step, and the leader writes the folder
  std::vector<RunObserver*> observers;
  const Hooks* hooks = nullptr;    // set in every step and evaluation
  const Corpus* corpus = nullptr;  // in place of data.path
};

// Trains until the last step, a stop, a failure under train.stop_on_failure, or a loss or gradient
// that is not finite. A stop that comes before the first step could be taken throws Stopped.
RunResult train(const Request& request, const RunOptions& options);

}  // namespace tapeformer
