#pragma once

// The rows of a zero-shot task. docs/zero-shot.md describes their three kinds.

#include <filesystem>
#include <string>
#include <vector>

#include "train/config/config.h"
#include "train/io/json.h"

namespace tapeformer {

struct ZeroShotRow {
  // From `context` and `continuation`; from `context`, `choices` and `gold`; or from
  // `sentence_good` and `sentence_bad`, which are two choices with no context.
  enum Kind { kContinuation, kChoices, kSentencePair };

  Kind kind = kContinuation;
  std::string place;  // such as "piqa.jsonl:12"
  std::string context;
  std::vector<std::string> answers;  // each without the space that joins it to the context
  size_t gold = 0;                   // the index of the right one
};

// Both give at least one row, and all of one kind. They throw an InputError that names a bad row.
// `path` is a file of rows in any format, or a folder of those.
std::vector<ZeroShotRow> read_zero_shot_rows(const std::filesystem::path& path,
                                             const DataConfig& config);
// From an array of objects.
std::vector<ZeroShotRow> zero_shot_rows_of(const OrderedJson& records);

}  // namespace tapeformer
