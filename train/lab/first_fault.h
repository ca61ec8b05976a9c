#pragma once

// Why a run stalled or diverged: the first layer and measure that left its range, and its spikes.

#include "train/lab/study.h"

namespace tapeformer {

struct Fault {
  int64_t step = 0;
  int64_t step_before = 0;       // the last that was measured, with all in range; 0 if none was
  std::optional<int64_t> layer;  // counted as in the diagnostics' lists. None for the head
  std::string measure;           // its key in diagnostics.jsonl
  double value = 0;
  std::string range;  // such as "up to 1000"
};

// The first since these lines were last all in range, so none if they end so. Within a step it is
// the first that the step computes: forward from the first layer, backward from the last, and then
// the update. docs/lab.md lists the ranges.
std::optional<Fault> first_fault(const std::vector<Diagnostics>& lines);
// That of a run which stalled, diverged or was abandoned. Any other has none.
std::optional<Fault> first_fault(const RunRecord& run);

// A sentence on it, after a space. Empty for a run that did none of those, or was not measured.
std::string describe_fault(const RunRecord& run);
// A sentence on how to measure them, if any such run was not. Or else empty.
std::string advice_on_diagnostics(const Study& study);

// The report's tables of faults and of spike scores.
void add_faults_and_spikes(Page& page, const Study& study);

}  // namespace tapeformer
