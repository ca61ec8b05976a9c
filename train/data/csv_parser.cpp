#include "train/data/csv_parser.h"

#include <utility>

namespace tapeformer {

std::optional<Cells> CsvParser::take_row(std::string_view& text) {
  while (!text.empty() && !failed_) {
    const char byte = text.front();
    text.remove_prefix(1);
    if (std::exchange(is_after_return_, byte == '\r') && byte == '\n') {  // the same line end
      if (place_ != kInQuotes) continue;
      if (!keeps_returns_) cell_.pop_back();
      cell_ += byte;
      continue;
    }
    if (place_ == kBeforeCell && cells_.empty()) {
      row_line_ = line_;
      row_size_ = 0;
    }
    ++row_size_;
    const bool ends_line = byte == '\n' || byte == '\r';
    if (ends_line) ++line_;
    if (place_ == kInQuotes) {
      if (byte == dialect_.quote) {
        place_ = kAtQuote;
      } else {
        cell_ += byte;
      }
    } else if (ends_line) {
      if (std::optional<Cells> row = finish()) return row;
    } else if (byte == dialect_.delimiter) {
      end_cell();
    } else {
      take_outside_quotes(byte);
    }
  }
  return std::nullopt;
}

std::optional<Cells> CsvParser::finish() {
  failed_ = failed_ || place_ == kInQuotes;
  if (failed_ || (place_ == kBeforeCell && cells_.empty())) return std::nullopt;
  end_cell();
  return std::exchange(cells_, {});
}

void CsvParser::take_outside_quotes(char byte) {
  const bool pads = dialect_.padded && (byte == ' ' || byte == '\t');
  if (place_ == kInCell) {
    cell_ += byte;  // even a quote, as in 5" disk
  } else if (pads) {
    if (place_ == kAtQuote) place_ = kAfterQuotes;
  } else if (byte == dialect_.quote && place_ != kAfterQuotes) {
    if (place_ == kAtQuote) cell_ += byte;  // two stand for one
    place_ = kInQuotes;
  } else if (place_ == kBeforeCell) {
    cell_ += byte;
    place_ = kInCell;
  } else {
    failed_ = true;
  }
}

void CsvParser::end_cell() {
  if (dialect_.padded && place_ == kInCell) cell_.erase(cell_.find_last_not_of(" \t") + 1);
  cells_.push_back(std::exchange(cell_, {}));
  place_ = kBeforeCell;
}

}  // namespace tapeformer
