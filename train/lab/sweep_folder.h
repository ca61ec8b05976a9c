// The files that a sweep keeps beside its cells, and reading runs back from folders.
#pragma once

#include "train/lab/study.h"

namespace tapeformer {

struct TitledStudy {
  std::string title;
  Study study;
};

// Marks the folder as a sweep's, so that it is never read as data, and lists its cells there. Of
// each run, only the name, the values, the seed and whether it failed are used.
void write_cell_list(const std::filesystem::path& folder, const std::string& title,
                     const std::vector<std::string>& axes, const std::vector<RunRecord>& runs);

// The last line of a cell's log.txt, which says why it failed.
std::string error_of_cell(const std::filesystem::path& cell);

// results.csv, with a row for each run.
std::string results_csv(const std::vector<std::string>& axes, const std::vector<RunRecord>& runs);

// Each folder is a run's or a sweep's. One sweep alone keeps its axes.
TitledStudy read_study(const std::vector<std::string>& folders);

}  // namespace tapeformer
