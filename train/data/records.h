#pragma once

// Files of rows with named fields, such as JSON Lines and CSV, of any size and in bounded memory.

#include <functional>
#include <optional>

#include "train/data/data_file.h"
#include "train/io/json.h"
#include "train/io/text.h"

namespace tapeformer {

constexpr size_t kLongestRow = 16 << 20;  // in bytes

// What a caller wants of each row.
struct Fields {
  std::vector<std::string> names;
  std::string keys;       // of the config, which set those names. Errors point to them
  bool optional = false;  // the names only help to find a table's header, which need not have them
  // If they are optional: the columns that a format which stores each apart must read. With none,
  // it gives one row of all its columns, each null.
  std::vector<std::string> needed;
};

// The rows of one file in one format.
class RowReader {
 public:
  virtual ~RowReader() = default;

  // An object of the row's fields, null for a row with no data, or nothing at the end.
  virtual std::optional<OrderedJson> next() = 0;
  // Where that row starts.
  virtual int64_t line() const = 0;
};

using OpenRows =
    std::function<std::unique_ptr<RowReader>(const DataFile&, const DataConfig&, const Fields&)>;
// By the name of the format. A binary one has its name in io/signatures.cpp, as "Parquet" does.
std::map<std::string, OpenRows>& row_formats();

std::unique_ptr<RowReader> open_json_rows(const DataFile& file, const DataConfig& config,
                                          const Fields& fields);
std::unique_ptr<RowReader> open_table_rows(const DataFile& file, const DataConfig& config,
                                           const Fields& fields);

std::unique_ptr<RowReader> open_parquet_rows(const DataFile& file, const DataConfig& config,
                                             const Fields& fields);

// The rows of a file in any of those formats. Errors name the file and the line.
class Records {
 public:
  Records(const DataFile& file, const DataConfig& config, Fields fields);

  // Moves to the next row. Returns false at the end.
  bool next();

  const OrderedJson& row() const { return row_; }
  // The value of fields.names[index]. An empty cell is null. Throws if the row lacks the field.
  const OrderedJson& value(size_t index) const;
  // The same as text, or nothing if it is null. Throws if it is anything else.
  std::optional<std::string> text(size_t index) const;

  int64_t line() const { return reader_->line(); }
  std::string place() const { return fmt::format("{}:{}", name_, line()); }

 private:
  std::string name_;
  Fields fields_;
  std::unique_ptr<RowReader> reader_;
  OrderedJson row_;
};

// Python writes a missing or infinite number as NaN or Infinity, which JSON does not have.
std::string with_null_for_non_finite(std::string_view row);

// Whether two names of a column differ only in case, spaces, hyphens and underscores.
bool same_name(std::string_view a, std::string_view b);

// Such as `"id", "body"`, for a message about a field that is not among them.
std::string list_of_names(const std::vector<std::string>& names);

}  // namespace tapeformer
