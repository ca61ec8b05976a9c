#pragma once

#include "train/lab/study.h"
#include "train/runs/run.h"

namespace tapeformer {

// The page for one run, for several, or for a sweep.
Page report_page(const std::string& title, const Study& study);
Page report_page(const std::vector<std::string>& folders);

// Writes a run's report.html whenever the run ends.
class ReportWriter : public RunObserver {
 public:
  void ended(const RunResult& result) override;
};

}  // namespace tapeformer
