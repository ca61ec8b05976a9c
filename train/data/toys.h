// Data that the program makes itself, named in data.path as toy:NAME-SIZE. docs/lab.md lists them.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "train/config/config_value.h"

namespace tapeformer {

inline bool is_toy(const std::filesystem::path& path) {
  return path.native().starts_with(kToyPrefix);
}

// Source, target, source, target, ... in an order that is random, and the same every time.
std::vector<std::string> toy_pairs(const std::string& name);

}  // namespace tapeformer
