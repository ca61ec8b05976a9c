// Rows of CSV and TSV. The header is the first row that names the wanted columns, and the delimiter
// is the one under which it does. Only a title may stand above it.

#include <algorithm>
#include <set>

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

// The columns of exactly this name, or else those that `same_name` takes for it.
std::vector<size_t> columns_named(const Cells& header, const std::string& name) {
  constexpr size_t kMostPadding = 64;
  std::vector<size_t> exact, alike;
  for (size_t i = 0; i < header.size(); ++i) {
    if (trimmed(header[i]) == trimmed(name)) exact.push_back(i);
    if (header[i].size() < name.size() + kMostPadding && same_name(header[i], name))
      alike.push_back(i);
  }
  return exact.empty() ? alike : exact;
}

int64_t count_wanted(const Cells& header, const Fields& fields) {
  return std::ranges::count_if(
      fields.names, [&](const std::string& name) { return !columns_named(header, name).empty(); });
}

// A header is never one or two sentences and a number. So a table that starts with those has none,
// and its columns get these names.
std::optional<Cells> names_without_header(const Cells& first) {
  const auto is_sentence = [](const std::string& cell) {
    return trimmed(cell).find(' ') != std::string::npos;
  };
  if (first.size() < 2 || first.size() > 3 || !number_in_text(first.back()) ||
      !std::all_of(first.begin(), first.end() - 1, is_sentence))
    return std::nullopt;
  return first.size() == 2 ? Cells{"first text", "value"}
                           : Cells{"first text", "second text", "value"};
}

// A row that may be the header.
struct Heading {
  Dialect dialect;
  Cells cells;
  int64_t rows_above = 0;  // -1 if the file has no header
  int64_t matches = -1;    // how many of the wanted columns it has

  // Where no row has a wanted column, the widest is the one to show.
  auto merit() const {
    return std::tuple(matches > 0, rows_above >= 0, matches, matches > 0 ? -rows_above : 0,
                      cells.size());
  }
};

// Whether a wanted name in `row` comes again in its column, in a row that is no copy of it.
bool recurs_below(const Cells& row, const Fields& fields, Dialect dialect, std::string_view below) {
  const auto wanted = std::ranges::find_if(
      row, [&](const std::string& cell) { return count_wanted({cell}, fields) > 0; });
  const auto column = static_cast<size_t>(wanted - row.begin());
  CsvParser parser(dialect);
  while (const std::optional<Cells> cells = parser.take_row(below)) {
    if (column < cells->size() && (*cells)[column] == *wanted && *cells != row) return true;
  }
  return false;
}

// The best of the first rows under one dialect.
Heading find_heading(std::string_view rest, const Fields& fields, Dialect dialect) {
  Heading best, without_header, row{dialect};
  CsvParser parser(dialect);
  int64_t fullest_above = 0;
  for (; row.rows_above <= kMostTitleRows; ++row.rows_above) {
    std::optional<Cells> cells = parser.take_row(rest);
    if (!cells) break;
    row.cells = std::move(*cells);
    row.matches = row.cells.size() > kMostFields ? 0 : count_wanted(row.cells, fields);
    // Below a row as full as itself, one such word may be data, like the intent "question".
    const int64_t filled = std::ssize(row.cells) - std::ranges::count_if(row.cells, is_blank);
    if (row.matches == 1 && filled > 1 && filled <= fullest_above &&
        (row.rows_above > 3 || recurs_below(row.cells, fields, dialect, rest)))
      row.matches = 0;
    fullest_above = std::max(fullest_above, filled);
    if (row.merit() > best.merit()) best = row;
    if (const auto names = row.rows_above == 0 ? names_without_header(row.cells) : std::nullopt)
      without_header = {dialect, *names, -1, count_wanted(*names, fields)};
  }
  return best.matches <= 0 && without_header.matches > 0 ? without_header : best;
}

Heading find_heading(const std::string& sample, const Fields& fields, char quote) {
  Heading best;
  for (const char delimiter : {',', ';', '\t', '|'}) {
    for (const bool padded : {false, true}) {
      Heading row = find_heading(sample, fields, Dialect{delimiter, quote, padded});
      if (row.merit() > best.merit()) best = std::move(row);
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

// Such as "Total,,108.5", which a spreadsheet may have as its last row.
bool could_be_total(const Cells& row) {
  constexpr size_t kLongestWord = 16;
  if (row.size() < 2 || row[0].size() > kLongestWord) return false;
  const auto is_sum = [](const std::string& cell) {
    return cell.find_first_not_of("0123456789.,- ") == std::string::npos;
  };
  const std::string word = case_folded(row[0].substr(0, row[0].find(':')));
  return (word == "total" || word == "totals" || word == "grand total") &&
         std::all_of(row.begin() + 1, row.end(), is_sum);
}

// In TSV, a cell with just the tabs of whole rows lies between two stray quotes, as in "big and
// 27".
bool swallows_rows(const Cells& row) {
  return std::ranges::any_of(row, [&](const std::string& cell) {
    const int64_t tabs = std::ranges::count(cell, '\t');
    return tabs > 0 && tabs == std::ranges::count(cell, '\n') * (std::ssize(row) - 1);
  });
}

bool breaks_quoting(std::string_view sample, Dialect dialect) {
  CsvParser parser(dialect);
  while (const std::optional<Cells> row = parser.take_row(sample)) {
    if (swallows_rows(*row)) return true;
  }
  return parser.failed();
}

class TableRows : public RowReader {
 public:
  TableRows(const DataFile& file, const DataConfig& config, const Fields& fields)
      : name_(file.path.string()), reader_(file.path, config.encoding, true) {
    while (text_.size() < kTableSample && reader_.read_more(text_)) {
    }
    rest_ = text_;
    const std::string sample = text_ + "\n";
    heading_ = find_heading(sample, fields, file.format == "tsv_unquoted" ? Dialect::kNone : '"');
    // Spreadsheets quote the cells of TSV as in CSV. Many data sets do not, and a quote is text.
    is_tsv_ = file.format != "csv" || heading_.dialect.delimiter == '\t';
    if (is_tsv_ && breaks_quoting(sample, heading_.dialect))
      heading_ = find_heading(sample, fields, Dialect::kNone);
    parser_ = CsvParser(heading_.dialect, !config.kept.empty());
    if (sample.find_first_not_of(" \t\r\n") == std::string::npos) return;
    if (heading_.cells.empty()) refuse_quoting();
    if (heading_.cells.size() > kMostFields)
      refuse("{}: a table may have {} columns", name_, kMostFields);
    name_columns(fields);
  }

  std::optional<OrderedJson> next() override {
    while (rows_ <= heading_.rows_above) {  // the title, and the header
      const std::optional<Cells> above = next_cells();
      if (!above) return std::nullopt;
      if (rows_++ == heading_.rows_above) heading_.cells = *above;
      next_line_ = parser_.next_line();
    }
    if (!waiting_) waiting_ = next_cells();
    if (!waiting_) return std::nullopt;
    // With one column, a spreadsheet saves an empty cell as an empty line.
    line_ = columns_.size() == 1 ? next_line_++ : parser_.line();
    if (line_ < parser_.line()) return OrderedJson();
    next_line_ = parser_.next_line();
    std::optional<Cells> cells = std::exchange(waiting_, std::nullopt);
    if ((cells->size() > 1 && *cells == heading_.cells) || std::ranges::all_of(*cells, is_blank))
      return OrderedJson();  // the header again, or a blank row
    if (could_be_total(*cells)) {
      waiting_ = next_cells();  // nothing, or a footer with one cell at most
      if (!waiting_ || std::all_of(waiting_->begin() + 1, waiting_->end(), is_blank))
        return OrderedJson();
    }
    if (is_tsv_ && swallows_rows(*cells)) refuse_quoting();
    while (cells->size() > columns_.size() && is_blank(cells->back())) cells->pop_back();
    if (cells->size() > columns_.size()) {
      refuse(
          "{}:{}: this row has {} cells, and the header has {}. Put quotes around a text that "
          "holds the delimiter",
          name_, line(), cells->size(), columns_.size());
    }
    cells->resize(columns_.size());
    OrderedJson row = OrderedJson::object();
    auto& values = row.get_ref<OrderedJson::object_t&>();
    values.reserve(fields_.size());
    for (const auto& [name, column] : fields_)
      values.emplace_back(name, value_of_cell((*cells)[column]));
    return row;
  }

  int64_t line() const override { return line_; }

 private:
  static OrderedJson value_of_cell(const std::string& cell) {
    return cell.empty() ? OrderedJson() : OrderedJson(cell);
  }

  void name_columns(const Fields& fields) {
    for (const std::string& cell : heading_.cells) columns_.emplace_back(trimmed(cell));
    Cells keys = columns_;
    for (const std::string& name : fields.names) {
      const std::vector<size_t> found = columns_named(heading_.cells, name);
      if (found.size() > 1)
        refuse("{} has {} columns named \"{}\". Rename all but one", name_, found.size(), name);
      if (fields.optional) continue;
      if (found.empty()) {
        refuse(
            "{} has no column \"{}\". Its columns are {}. Name the column in {}, add a header row "
            "if it has none, or set data.format to text for the raw file",
            name_, name, list_of_names(columns_), fields.keys);
      }
      keys[found[0]] = name;
    }
    std::set<std::string> seen;
    for (size_t i = 0; i < keys.size(); ++i) {
      while (!seen.insert(keys[i]).second && !keys[i].empty()) keys[i] += fmt::format(".{}", i + 1);
      if (!keys[i].empty()) fields_.emplace_back(keys[i], i);
    }
  }

  std::optional<Cells> next_cells() {
    while (true) {
      std::optional<Cells> cells = parser_.take_row(rest_);
      if (parser_.row_size() > kLongestRow) {
        refuse("{}:{}: a row may be {} MiB long. Check that its quotes close", name_,
               parser_.line(), kLongestRow >> 20);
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
        name_, parser_.line(),
        is_tsv_ ? ", or set data.format to tsv_unquoted if quotes are text" : "");
  }

  std::string name_;
  TextReader reader_;
  std::string text_;
  std::string_view rest_;  // of `text_`, not yet parsed
  CsvParser parser_{Dialect()};
  bool is_tsv_ = false;
  Heading heading_;
  std::vector<std::string> columns_;
  std::vector<std::pair<std::string, size_t>> fields_;  // each with its column
  int64_t rows_ = 0;                                    // of the title and the header, so far
  std::optional<Cells> waiting_;                        // behind some empty lines
  int64_t line_ = 0, next_line_ = 1;
};

}  // namespace

std::unique_ptr<RowReader> open_table_rows(const DataFile& file, const DataConfig& config,
                                           const Fields& fields) {
  return std::make_unique<TableRows>(file, config, fields);
}

}  // namespace tapeformer
