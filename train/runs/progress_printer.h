#pragma once

#include "train/io/progress.h"
#include "train/runs/run.h"

namespace tapeformer {

// Says how a run is going, in notes and status lines.
class ProgressPrinter : public RunObserver {
 public:
  explicit ProgressPrinter(int ranks = 1) : ranks_(ranks) {}

  void started(const RunSetup& run, const std::filesystem::path& folder) override;
  void stepped(const Metrics& metrics) override;
  void ended(const RunResult& result) override;

 private:
  int ranks_;
  int64_t first_step_ = 0;
  const TrainConfig* train_ = nullptr;  // the run's own, since a time budget revises its steps
  Stopwatch since_start_;
  bool is_ramp_ = false;
};

}  // namespace tapeformer
