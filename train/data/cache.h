#pragma once

#include <functional>
#include <optional>

#include "train/config/config.h"
#include "train/io/files.h"

namespace tapeformer {

// Keeps what is slow to make from some data files, such as their tokens, until one of them changes.
// What a few small files give is quick to make again, and stays in memory.
class DataCache {
 public:
  using Write = std::function<void(std::string_view)>;

  // `paths` are as the config gives them, and `files` what they stand for.
  DataCache(const Paths& paths, const Paths& files, const DataConfig& config);

  // What `make` writes. `recipe` must hold all that this depends on, besides the files. Of several
  // processes that want one entry, one makes it while the others wait.
  SharedBytes get(const std::string& recipe, const std::function<void(const Write&)>& make) const;

  // The contents of an entry's file, unless it is missing or damaged.
  static std::optional<SharedBytes> read_entry(const std::filesystem::path& file);

 private:
  std::filesystem::path folder_;  // empty if nothing is kept
  std::string stamp_;             // of the files as they are now
};

}  // namespace tapeformer
