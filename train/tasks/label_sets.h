#pragma once

// Rows that may have several labels each: as a list, in one cell as "billing, login", as a vector
// of 0 and 1, or in a column for each label.

#include "train/data/row_source.h"

namespace tapeformer {

// A role in DataConfig::roles that marks a model's rows as such, and says how its cells were split.
constexpr const char* kLabelSetRole = "label_set";

// For DataConfig::has_label_sets. Nothing if the config leaves it to the data.
std::optional<bool> asks_for_label_sets(const Config& config);

// If the rows of these files have sets of labels, makes each row's label an array of them, or null
// where it is unknown, and returns the value for kLabelSetRole. That is decided by
// config.has_label_sets, or else by the model's roles, or else from the whole column.
std::optional<std::string> read_label_sets(std::span<std::vector<Row>> files,
                                           const DataConfig& config);

// For RowRules::class_of: the rarest of a row's labels, so that validation has its share of each.
std::function<std::string(const Row&)> rarest_label_among(std::span<const std::vector<Row>> files);

}  // namespace tapeformer
