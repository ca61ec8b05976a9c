#include "train/data/csv_parser.h"

#include <csv.h>

#include <algorithm>
#include <utility>

namespace tapeformer {
namespace {

constexpr unsigned char kCsvOptions = CSV_STRICT | CSV_STRICT_FINI;

}  // namespace

CsvParser::CsvParser(Dialect dialect)
    : parser_(new csv_parser{}, [](csv_parser* parser) {
        csv_free(parser);
        delete parser;
      }) {
  csv_init(parser_.get(), kCsvOptions);
  csv_set_delim(parser_.get(), dialect.delimiter);
  csv_set_quote(parser_.get(), dialect.quote);
  csv_set_blk_size(parser_.get(), 1 << 16);
  // libcsv trims unquoted cells by default, but a text's spaces are part of it.
  if (!dialect.padded) csv_set_space_func(parser_.get(), [](unsigned char) { return 0; });
}

// A line at a time, so that libcsv ends at most one row.
std::optional<Cells> CsvParser::take_row(std::string_view& text) {
  const auto ends_line = [](char byte) { return byte == '\n' || byte == '\r'; };
  while (!text.empty() && !row_ && !failed_) {
    if (!in_row_) {
      row_line_ = line_;
      row_size_ = 0;
      in_row_ = !ends_line(text[0]);
    }
    const std::string_view line =
        text.substr(0, std::ranges::find_if(text, ends_line) - text.begin() + 1);
    parse(line);
    text.remove_prefix(line.size());
    row_size_ += line.size();
    if (ends_line(line.back())) ++line_;
  }
  return std::exchange(row_, std::nullopt);
}

std::optional<Cells> CsvParser::finish() {
  if (!failed_) failed_ = csv_fini(parser_.get(), add_cell, end_row, this) != 0;
  return std::exchange(row_, std::nullopt);
}

void CsvParser::parse(std::string_view text) {
  while (true) {
    text.remove_prefix(csv_parse(parser_.get(), text.data(), text.size(), add_cell, end_row, this));
    if (text.empty()) return;
    failed_ = parser_->quoted != 0 || csv_error(parser_.get()) != CSV_EPARSE;
    if (failed_) return;
    // Strict mode also stops at a quote within an unquoted cell, as in 5" disk. That one is text.
    csv_set_opts(parser_.get(), 0);
    text.remove_prefix(csv_parse(parser_.get(), text.data(), 1, add_cell, end_row, this));
    csv_set_opts(parser_.get(), kCsvOptions);
  }
}

void CsvParser::add_cell(void* bytes, size_t size, void* self) {
  static_cast<CsvParser*>(self)->cells_.emplace_back(
      std::string_view(static_cast<const char*>(bytes), size));
}

void CsvParser::end_row(int /*terminator*/, void* self) {
  CsvParser& parser = *static_cast<CsvParser*>(self);
  parser.row_ = std::exchange(parser.cells_, {});
  parser.in_row_ = false;
}

}  // namespace tapeformer
