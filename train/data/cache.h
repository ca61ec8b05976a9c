#pragma once

#include <functional>
#include <optional>

#include "train/data/data_file.h"
#include "train/io/files.h"
#include "train/io/stored_bytes.h"

namespace tapeformer {

// Keeps what is slow to make from some data files, such as their tokens, until one of them changes.
// What a few small files give is quick to make again, and stays in memory.
class DataCache {
 public:
  using Write = std::function<void(std::string_view)>;

  // `paths` are as the config gives them, and `files` what they stand for.
  DataCache(const Paths& paths, const DataFiles& files, const DataConfig& config);

  // What `make` writes. `recipe` must hold all that this depends on, besides the files and the
  // keys that say how they are read. Of several
  // processes that want one entry, one makes it while the others wait. Throws an InputError
  // if a file has changed since this object was made.
  StoredBytes get(const std::string& recipe, const std::function<void(const Write&)>& make) const;

  // The contents of an entry's file, unless it is missing or damaged.
  static std::optional<StoredBytes> read_entry(const std::filesystem::path& file);

 private:
  void make_from_unchanged_files(const std::function<void(const Write&)>& make,
                                 const Write& write) const;

  Paths files_;
  std::vector<std::string> states_;  // of each file: its name, size and times
  std::string stamp_;                // a hash of those
  std::string reading_;              // the keys that say how the files are read
  std::filesystem::path folder_;     // empty if nothing is kept
};

}  // namespace tapeformer
