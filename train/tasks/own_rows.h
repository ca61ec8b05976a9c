#pragma once

// The rows of an objective that names its own columns.

#include "train/tasks/kinds.h"

namespace tapeformer {

// For TaskKind::open. Throws an InputError if the kind's columns make no sense.
OpenSource own_row_reader(const TaskKind& kind);

RowFields fields_of(const Row& row);
// A number is taken as its text.
OrderedJson value_of_field(const Field& field);
// Those of the fields that make up a prompt, as a row of chat_columns.
Row prompt_row(const RowFields& fields);

// Whether the first file of data.path has rows with a prompt and its answer.
bool holds_chats(const DataConfig& config);

}  // namespace tapeformer
