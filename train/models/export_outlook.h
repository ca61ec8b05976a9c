#pragma once

// Where a model will export, and what stands in the way elsewhere. It is known from the config and
// the tokenizer, so before any training.

#include "train/formats/stored_model.h"

namespace tapeformer {

struct ExportOutlook {
  using Reasons = std::vector<std::pair<std::string, std::string>>;  // by format

  std::vector<std::string> formats;
  Reasons obstacles;  // of the other formats
  Reasons caveats;    // for those of `formats` that some of their readers cannot run

  // With the keys export_formats, export_obstacles and export_caveats.
  OrderedJson json() const;
  // For a run's first lines. It names only the first few obstacles of a format.
  std::string sentence() const;
};

// `model` needs no weights.
ExportOutlook export_outlook(const StoredModel& model);

}  // namespace tapeformer
