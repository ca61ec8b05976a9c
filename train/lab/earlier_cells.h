// What a sweep's folder holds from earlier commands. Results from other settings, text or code must
// not end up in one table with new ones, and all the others belong there.
#pragma once

#include "train/lab/sweep_file.h"
#include "train/lab/sweep_folder.h"

namespace tapeformer {

// In a cell's folder, the config as the sweep asked for it. The run's own config.yaml has more
// filled in. Its first line is a stamp, which identifies its text.
constexpr const char* kCellRequest = "cell.yaml";

// Throws an InputError if the folder `run` holds anything but a run of this very cell.
void check_same_request(const SweepCell& cell, const std::string& stamp,
                        const std::filesystem::path& run);

// The plan's cells, which have these stamps, and among them in the order of the grid the earlier
// runs that differ from them only along the axes. Any other earlier run is listed as left out.
CellList list_cells(const SweepPlan& plan, const std::vector<std::string>& stamps,
                    const std::filesystem::path& folder);

}  // namespace tapeformer
