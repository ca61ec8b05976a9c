// The files that a sweep keeps beside its cells, and reading runs back from folders.
#pragma once

#include "train/lab/study.h"

namespace tapeformer {

struct TitledStudy {
  std::string title;
  Study study;
};

// A cell's place in its sweep.
struct ListedCell {
  std::string folder;
  std::vector<std::string> axes, values;
  std::vector<std::vector<std::string>> keys;  // those that each of its values sets
  int64_t seed = 0;
  int64_t parameters = 0;  // the count that its width was chosen for, if any
  bool failed = false;
  std::string why_left_out;
};

struct CellList {
  std::string title;
  std::vector<std::string> axes;
  std::vector<ListedCell> cells;
  std::vector<ListedCell> left_out;  // earlier cells that do not compare with those

  // A sentence on the cells that are left out. Empty if there are none.
  std::string remark() const;
};

// Empty if the folder has no list that can be read, as those of earlier releases have not.
CellList read_cell_list(const std::filesystem::path& folder);
// It also marks the folder as a sweep's, so that it is never read as data.
void write_cell_list(const std::filesystem::path& folder, const CellList& list);

bool holds_a_run(const std::filesystem::path& folder);
// With what its folder in `sweep` holds, if it has started.
RunRecord read_cell(const std::filesystem::path& sweep, const ListedCell& cell);

// The last line of a cell's log.txt, which says why it failed.
std::string error_of_cell(const std::filesystem::path& cell);

// results.csv, with a row for each run.
std::string results_csv(const std::vector<std::string>& axes, const std::vector<RunRecord>& runs);

// Each folder is a run's or a sweep's. Sweeps keep their arms.
TitledStudy read_study(const std::vector<std::string>& folders);

}  // namespace tapeformer
