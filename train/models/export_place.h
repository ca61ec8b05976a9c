#pragma once

// Where an export goes. It replaces only an earlier export that nothing depends on, and only when
// the new one is whole.

#include "train/models/exporters.h"

namespace tapeformer {

class ExportPlace {
 public:
  // Throws an InputError if an export of `source` to `out` would destroy anything.
  ExportPlace(const Exporter& exporter, const std::filesystem::path& out,
              const StoredModel& source);
  ~ExportPlace();
  ExportPlace(const ExportPlace&) = delete;
  ExportPlace& operator=(const ExportPlace&) = delete;

  // The folder or file to write in place of `out`. It lies beside that, until `commit`.
  std::filesystem::path staged() const;
  const std::filesystem::path& destination() const { return place_; }
  // Moves what was written to its place, and removes what is left of the earlier export.
  void commit() const;

 private:
  bool is_folder_;
  std::filesystem::path place_, staging_;
  Paths replaced_;  // every file that an export of this format may have there
};

}  // namespace tapeformer
