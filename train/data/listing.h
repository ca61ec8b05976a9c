#pragma once

#include <map>

#include "train/config/config.h"

namespace tapeformer {

// What an objective reads, which decides what in a folder is data.
enum class DataKind {
  kRunningText,
  kRows,
  kAlignedFiles,  // line n of one pairs with line n of the other. They may be the same file
  kClips,         // recordings, and tables that name them by relative paths
};

// The files that some paths stand for, each once. A folder stands for the data under it, in order
// of name.
struct FileListing {
  FileListing(const Paths& paths, const DataConfig& config, DataKind kind);

  // Such as "; skipped 1 hidden (.git), 1 run folder(s) (runs/a)", or nothing.
  std::string what_was_skipped() const;

  DataKind kind;
  Paths files;
  std::map<std::string, std::vector<std::string>> skipped;  // names, by the reason
};

// Leaves a file that is in both listings, itself or as a copy, in only one: in `validation`, unless
// training would then have none. Returns false, and changes nothing, if they have the same files.
bool separate(FileListing& training, FileListing& validation);

}  // namespace tapeformer
