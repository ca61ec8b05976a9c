#pragma once

#include "train/lab/study.h"
#include "train/lab/sweep_file.h"

namespace tapeformer {

struct SweepResult {
  Study study;
  int64_t failed = 0;
  int signal = 0;  // that stopped the sweep
};

// Runs the cells that `folder` does not hold finished, each in a process of its own, and writes
// results.csv, report.html and figures/. The caller must not have used the kernels: their threads
// would not survive the fork. The ranks share the folder and take the cells in turn, and only the
// leader has a result.
std::optional<SweepResult> run_sweep(const SweepPlan& plan, const std::filesystem::path& folder,
                                     const std::string& title, const Ranks& ranks = {});

}  // namespace tapeformer
