#pragma once

#include "train/lab/study.h"
#include "train/runs/run.h"

namespace tapeformer {

// The page for one run, for several, or for a sweep.
Page report_page(const std::string& title, const Study& study);
// The page for the folders of runs or sweeps. Writes it to `out` and its results to `table`, where
// those are given.
Page write_report(const std::vector<std::string>& folders,
                  const std::optional<std::filesystem::path>& out,
                  const std::optional<std::filesystem::path>& table);

// Writes a run's report.html whenever the run ends.
class ReportWriter : public RunObserver {
 public:
  void ended(const RunResult& result) override;
};

}  // namespace tapeformer
