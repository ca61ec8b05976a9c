#pragma once

#include <map>

#include "train/config/config.h"

namespace tapeformer {

// The files that some paths stand for. A folder stands for all under it, in order of name.
struct FileListing {
  FileListing(const Paths& paths, const DataConfig& config);

  // Such as "; skipped 1 hidden (.git), 1 run folder(s) (runs/a)", or nothing.
  std::string what_was_skipped() const;

  Paths files;
  std::map<std::string, std::vector<std::string>> skipped;  // names, by the reason
};

}  // namespace tapeformer
