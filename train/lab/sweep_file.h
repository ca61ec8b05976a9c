#pragma once

#include "train/config/config_file.h"

namespace tapeformer {

// One run of a sweep.
struct SweepCell {
  std::string folder;               // a name made from its values
  std::vector<std::string> values;  // along the axes
  Request config;                   // its keys are each valid, but may not suit each other
  std::vector<std::vector<std::string>> keys;  // those that each of its values sets
};

struct SweepPlan {
  std::vector<std::string> axes;  // "arm" if the file has arms, and then the grid's keys
  std::vector<SweepCell> cells;
  // If set, each cell's width is still to be chosen, so that it has so many. That takes the data.
  std::optional<int64_t> parameters;
};

// Reads `base`, `set`, `arms`, `grid` and `parameters`. An override applies to every run, and so
// pins an axis of that name to its one value; "grid.key=[...]" replaces or adds an axis;
// "arm=[...]" keeps only those arms.
SweepPlan read_sweep(const std::filesystem::path& file, const std::vector<std::string>& overrides);
// The same from such a file's settings. `name` stands for them in errors.
SweepPlan plan_sweep(const std::string& name, const Settings& settings, const Settings& overrides);

}  // namespace tapeformer
