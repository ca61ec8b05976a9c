#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tapeformer {

// How a table is written.
struct Dialect {
  static constexpr char kNone = '\xFF';  // a byte that UTF-8 never has

  char delimiter = ',';
  char quote = '"';
  bool padded = false;  // with spaces around its cells, as in "id, text"
};

using Cells = std::vector<std::string>;

// Splits text into rows of cells, as RFC 4180 has it, and skips blank lines. It is our own because
// Debian and conda-forge have no C or C++ reader in common.
class CsvParser {
 public:
  // A CRLF within a quoted cell becomes LF, unless it `keeps_returns`.
  explicit CsvParser(Dialect dialect, bool keeps_returns = false)
      : dialect_(dialect), keeps_returns_(keeps_returns) {}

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
  // kAtQuote is just after a quote in a quoted cell, which ends it unless another follows.
  enum Place { kBeforeCell, kInCell, kInQuotes, kAtQuote, kAfterQuotes };

  void take_outside_quotes(char byte);
  void end_cell();

  Dialect dialect_;
  bool keeps_returns_, is_after_return_ = false;
  Place place_ = kBeforeCell;
  std::string cell_;
  Cells cells_;
  bool failed_ = false;
  int64_t line_ = 1, row_line_ = 1;
  size_t row_size_ = 0;
};

}  // namespace tapeformer
