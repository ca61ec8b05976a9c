#pragma once

// A run folder's code.json has the version of the user's block and objective, so that one run or
// one sweep never mixes the results of different code.

#include <filesystem>

#include "train/config/config.h"

namespace tapeformer {

// Writes nothing if neither has a version.
void record_code_versions(const Config& config, const std::filesystem::path& folder);

// Refuses to continue the run in `folder` if it took steps with another version.
void check_same_code(const Config& config, const std::filesystem::path& folder);

}  // namespace tapeformer
