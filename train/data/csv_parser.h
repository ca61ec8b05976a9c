#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

struct csv_parser;

namespace tapeformer {

// How a table is written.
struct Dialect {
  static constexpr char kNone = '\xFF';  // a byte that UTF-8 never has

  char delimiter = ',';
  char quote = '"';
  bool padded = false;  // with spaces around its cells, as in "id, text"
};

using Cells = std::vector<std::string>;

// Splits text into rows of cells, with libcsv.
class CsvParser {
 public:
  explicit CsvParser(Dialect dialect);

  // Uses up `text` to the end of the next row, and returns that. Returns nothing if the text ends
  // first, or if it has failed.
  std::optional<Cells> take_row(std::string_view& text);
  // The last row of a text that has no final line end.
  std::optional<Cells> finish();

  // Whether a quoted cell was never closed, or went on after its closing quote.
  bool failed() const { return failed_; }
  // Of the last row, whole or not: where it starts, and its bytes.
  int64_t line() const { return row_line_; }
  size_t row_size() const { return row_size_; }
  // The line after that row.
  int64_t next_line() const { return line_; }

 private:
  void parse(std::string_view text);
  static void add_cell(void* bytes, size_t size, void* self);
  static void end_row(int terminator, void* self);

  std::shared_ptr<csv_parser> parser_;
  Cells cells_;
  std::optional<Cells> row_;
  bool failed_ = false, in_row_ = false;
  int64_t line_ = 1, row_line_ = 1;
  size_t row_size_ = 0;
};

}  // namespace tapeformer
