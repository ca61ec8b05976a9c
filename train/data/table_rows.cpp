// Rows of CSV and TSV. The header is the first row that names the wanted columns, and the delimiter
// is the one under which it does.

#include <algorithm>

#include "train/data/csv_parser.h"
#include "train/data/records.h"

namespace tapeformer {
namespace {

constexpr size_t kTableSample = 256 << 10;  // the bytes that the header is looked for in
constexpr int64_t kMostTitleRows = 20;

std::string_view trimmed(std::string_view cell) {
  cell.remove_prefix(std::min(cell.size(), cell.find_first_not_of(" \t")));
  return cell.substr(0, cell.find_last_not_of(" \t") + 1);
}

// The columns of exactly this name, or else those that differ from it only in case.
std::vector<size_t> columns_named(const Cells& header, const std::string& name) {
  std::vector<size_t> exact, alike;
  for (size_t i = 0; i < header.size(); ++i) {
    if (trimmed(header[i]) == trimmed(name)) exact.push_back(i);
    if (case_folded(trimmed(header[i])) == case_folded(trimmed(name))) alike.push_back(i);
  }
  return exact.empty() ? alike : exact;
}

// A row that may be the header.
struct Heading {
  Dialect dialect;
  Cells cells;
  int64_t rows_above = 0;
  int64_t matches = -1;  // how many of the wanted columns it has

  // Where no row has a wanted column, the widest is the one to show.
  auto merit() const { return std::tuple(matches, matches > 0 ? -rows_above : 0, cells.size()); }
};

Heading find_heading(const std::string& sample, const Fields& fields, char quote) {
  Heading best;
  for (const char delimiter : {',', ';', '\t', '|'}) {
    for (const bool padded : {false, true}) {
      Heading row{{delimiter, quote, padded}};
      CsvParser parser(row.dialect);
      for (std::string_view rest = sample; row.rows_above <= kMostTitleRows; ++row.rows_above) {
        std::optional<Cells> cells = parser.take_row(rest);
        if (!cells) break;
        row.cells = std::move(*cells);
        row.matches = std::ranges::count_if(fields.names, [&](const std::string& name) {
          return !columns_named(row.cells, name).empty();
        });
        if (row.merit() > best.merit()) best = row;
      }
    }
  }
  const auto starts_with_space = [](const std::string& cell) { return cell.starts_with(' '); };
  if (best.cells.size() == 1) {
    best.dialect.delimiter = Dialect::kNone;  // so each line is one text, commas and all
  } else if (!best.cells.empty() &&
             std::all_of(best.cells.begin() + 1, best.cells.end(), starts_with_space)) {
    best.dialect.padded = true;
  }
  return best;
}

bool breaks_quoting(std::string_view sample, Dialect dialect) {
  CsvParser parser(dialect);
  while (parser.take_row(sample)) {
  }
  return parser.failed();
}

class TableRows : public RowReader {
 public:
  TableRows(const DataFile& file, const DataConfig& config, const Fields& fields)
      : name_(file.path.string()), reader_(file.path, config.encoding) {
    while (text_.size() < kTableSample && reader_.read_more(text_)) {
    }
    rest_ = text_;
    const std::string sample = text_ + "\n";
    heading_ = find_heading(sample, fields, file.format == "tsv_unquoted" ? Dialect::kNone : '"');
    // Spreadsheets quote the cells of TSV as in CSV. Many data sets do not, and a quote is text.
    is_tsv_ = file.format != "csv" || heading_.dialect.delimiter == '\t';
    if (is_tsv_ && breaks_quoting(sample, heading_.dialect))
      heading_ = find_heading(sample, fields, Dialect::kNone);
    parser_ = CsvParser(heading_.dialect);
    if (sample.find_first_not_of(" \t\r\n") == std::string::npos) return;
    if (heading_.cells.empty()) refuse_quoting();
    name_columns(fields);
  }

  std::optional<Json> next() override {
    std::optional<Cells> cells = next_cells();
    if (cells && rows_++ == heading_.rows_above) {
      heading_.cells = std::move(*cells);
      return next();
    }
    if (!cells) return std::nullopt;
    // Titles above the header, the header again, and blank rows hold no data.
    if (rows_ <= heading_.rows_above || (cells->size() > 1 && *cells == heading_.cells) ||
        std::ranges::all_of(*cells, is_blank))
      return Json();
    while (cells->size() > columns_.size() && is_blank(cells->back())) cells->pop_back();
    if (cells->size() > columns_.size()) {
      refuse(
          "{}:{}: this row has {} cells, and the header has {}. Put quotes around a text that "
          "holds the delimiter",
          name_, line(), cells->size(), columns_.size());
    }
    cells->resize(columns_.size());
    Json row = Json::object();
    for (const auto& [name, column] : wanted_) row[name] = value_of_cell((*cells)[column]);
    for (size_t i = 0; i < columns_.size(); ++i) {
      if (!row.contains(columns_[i])) row[columns_[i]] = value_of_cell((*cells)[i]);
    }
    return row;
  }

  int64_t line() const override { return parser_.line(); }

 private:
  static Json value_of_cell(const std::string& cell) { return cell.empty() ? Json() : Json(cell); }

  void name_columns(const Fields& fields) {
    for (const std::string& cell : heading_.cells) columns_.emplace_back(trimmed(cell));
    for (const std::string& name : fields.names) {
      const std::vector<size_t> found = columns_named(heading_.cells, name);
      if (found.size() > 1)
        refuse("{} has {} columns named \"{}\". Rename all but one", name_, found.size(), name);
      if (found.empty() && fields.optional) continue;
      if (found.empty()) {
        refuse(
            "{} has no column \"{}\". Its columns are {}. Name the column in {}, add a header row "
            "if it has none, or set data.format to text for the raw file",
            name_, name, list_of_names(columns_), fields.keys);
      }
      wanted_[name] = found[0];
    }
  }

  std::optional<Cells> next_cells() {
    while (true) {
      std::optional<Cells> cells = parser_.take_row(rest_);
      if (parser_.row_size() > kLongestRow) {
        refuse("{}:{}: a row may be {} MiB long. Check that its quotes close", name_, line(),
               kLongestRow >> 20);
      }
      if (parser_.failed()) refuse_quoting();
      if (cells) return cells;
      text_.clear();
      const bool has_more = reader_.read_more(text_);
      rest_ = text_;
      if (has_more) continue;
      cells = parser_.finish();
      if (parser_.failed()) refuse_quoting();
      return cells;
    }
  }

  [[noreturn]] void refuse_quoting() const {
    refuse(
        "{}:{}: a quoted cell is not closed, or goes on after its closing quote. Write a quote "
        "within one as \"\"{}",
        name_, line(), is_tsv_ ? ", or set data.format to tsv_unquoted if quotes are text" : "");
  }

  std::string name_;
  TextReader reader_;
  std::string text_;
  std::string_view rest_;  // of `text_`, not yet parsed
  CsvParser parser_{Dialect()};
  bool is_tsv_ = false;
  Heading heading_;
  std::vector<std::string> columns_;
  std::map<std::string, size_t> wanted_;  // the column of each field
  int64_t rows_ = 0;
};

}  // namespace

std::unique_ptr<RowReader> open_table_rows(const DataFile& file, const DataConfig& config,
                                           const Fields& fields) {
  return std::make_unique<TableRows>(file, config, fields);
}

}  // namespace tapeformer
