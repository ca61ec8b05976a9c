#pragma once

// A row has a few values, each under its role, such as a text and its label.

#include <functional>

#include "train/data/columns.h"
#include "train/data/data_file.h"
#include "train/io/json.h"

namespace tapeformer {

struct Row {                     // NOLINT(bugprone-exception-escape): destroying Json allocates
  OrderedJson values;            // by role. An optional one that is empty is missing
  std::string place;             // such as "tickets.csv:12"
  std::filesystem::path folder;  // of its file, from which any paths in it start
  Names typed;                   // the roles whose texts with_typed_columns took for numbers
  OrderedJson kept;              // the values of DataConfig::kept, by those names

  // A number is taken as its digits, and null as no text.
  std::string text(const char* role) const;
  [[noreturn]] void reject(const std::string& cause) const;
};

// Rows that are read as they are asked for. Blank ones come too, so that row n stays row n.
struct RowStream {
  ColumnChoice columns;
  std::function<std::optional<Row>()> next;  // nothing at the end
};

// By `columns`, and by config.roles if the model has those already. Each line of a plain text file
// fills the first role.
RowStream stream_rows(const DataFile& file, const DataConfig& config, const Columns& columns);
// The same for an array of records, each an object or else the first role's value.
RowStream stream_rows(OrderedJson records, const DataConfig& config, const Columns& columns);
// Rows that have their roles already.
RowStream stream_rows(std::vector<Row> rows);

// The number that a table's cell stands for, with 1 and 0 for true and false in any case. Digits
// after a leading zero, as in 007, are a text.
std::optional<double> number_in_cell(std::string_view cell);
// A table holds only texts. This fills in Row::typed for each column that has only numbers or only
// bools. In such a column, a mark such as NaN or N/A becomes a missing value.
RowStream with_typed_columns(const RowStream& table);

// The names of a file's columns. In JSON, a field counts wherever it first appears. `sought` are
// those that tell a table's header from its title.
Names columns_of(const DataFile& file, const DataConfig& config, const Names& sought);

// Like `identify`, but the name of a field says nothing of a file's format.
DataFiles identify_rows(const Paths& files, DataConfig config);

// The form in which two texts count as the same: without regard to case, to spacing, or to how
// Unicode composes their letters.
std::string comparable(std::string_view text);

}  // namespace tapeformer
