#pragma once

#include "train/lab/study.h"
#include "train/lab/sweep_file.h"

namespace tapeformer {

struct SweepResult {
  // A row for each arm, to print.
  Table table() const;

  Study study;
  int64_t failed = 0;
  bool stopped = false;
};

struct SweepOptions {
  std::filesystem::path folder;
  std::string title;
  // A program and its first arguments. Given the rest, it must pass them to run_cell. It is a new
  // process, so it has to register any blocks again.
  std::vector<std::string> worker;
  Ranks ranks;  // they share the folder and take the cells in turn
};

// Runs the cells that the folder does not hold finished, each in a process of its own, and writes
// results.csv, report.html and figures/, with any earlier cells that compare with them. Only the
// leader has a result.
std::optional<SweepResult> run_sweep(SweepPlan plan, const SweepOptions& options);

// A worker's job. Each of `given` is a key that the user set, as "key=where it was set".
void run_cell(const std::filesystem::path& folder, const std::vector<std::string>& given);

}  // namespace tapeformer
