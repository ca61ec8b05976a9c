#pragma once

// The files that a config names, and how they are found again once their folder has moved.

#include <functional>

#include "train/config/config.h"

namespace tapeformer {

// Visits each path of a file or folder, in a fixed order. Names such as hf:ORG/NAME are not paths.
void for_each_path(Config& config, const std::function<void(std::filesystem::path&)>& visit);

// The folder that holds `file`, as an absolute path.
std::filesystem::path folder_holding(const std::filesystem::path& file);

// The YAML of a config that is to be kept in `file`. A path is written relative to that file where
// the two are likely to move together: where they share a folder that does not hold the user's
// home.
std::string to_yaml_in(const std::filesystem::path& file, Config config);

// Where a path of `stale` leads nowhere, and `current` has a file of the same name in its place,
// takes that to be the same file, moved.
void follow_moves(Config& stale, Config current);

}  // namespace tapeformer
