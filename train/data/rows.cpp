#include "train/data/rows.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <map>
#include <set>

#include "train/data/records.h"
#include "train/io/progress.h"
#include "train/tokenizers/splitter.h"

namespace tapeformer {
namespace {

bool is_empty_value(const OrderedJson& value) {
  return value.is_null() || (value.is_string() && is_blank(value.get_ref<const std::string&>()));
}

// In lower case, and without the spaces around it.
std::string bare_cell(std::string_view cell) {
  cell.remove_prefix(std::min(cell.size(), cell.find_first_not_of(" \t")));
  std::string bare(cell.substr(0, cell.find_last_not_of(" \t") + 1));
  for (char& letter : bare) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return bare;
}

// What a cell says in a column for one label. An empty one says no.
std::optional<bool> flag_in(const OrderedJson& value) {
  if (is_empty_value(value)) return false;
  const std::string cell = bare_cell(value.is_string() ? value.get<std::string>() : value.dump());
  const double number = number_in_cell(cell).value_or(-1);
  if (number == 1 || cell == "yes" || cell == "y" || cell == "x") return true;
  if (number == 0 || cell == "no" || cell == "n") return false;
  return std::nullopt;
}

bool is_unknown_flag(const OrderedJson& value) {
  const std::string cell = bare_cell(value.is_string() ? value.get<std::string>() : value.dump());
  const bool is_sheet_error = cell.starts_with('#') && (cell.ends_with('!') || cell == "#name?");
  return number_in_cell(cell) == -1 || cell == "n/a" || cell == "#n/a" || cell == "nan" ||
         cell == "?" || is_sheet_error;
}

// The fields of some records, in order of their first appearance.
class FieldNames {
 public:
  void add(const OrderedJson& record, const std::string& place) {
    for (auto field = record.begin(); record.is_object() && field != record.end(); ++field) {
      if (seen_.insert(field.key()).second) names.push_back(field.key());
    }
    if (names.size() > kMostFields)
      refuse("{}: rows may have {} different fields", place, kMostFields);
  }

  Names names;

 private:
  std::set<std::string> seen_;
};

// Puts the values of records under their roles.
class RowMaker {
 public:
  RowMaker(const Names& present, Columns columns, const DataConfig& config,
           const std::string& place, const KeepLabels& keep_labels = {})
      : columns_(std::move(columns)), trained_(config.roles) {
    if (present.empty()) return;
    choice = choose_columns(present, columns_, trained_, place, keep_labels);
    for (const std::string& name : config.kept) {
      auto found = std::ranges::find(present, name);
      if (found == present.end())
        found = std::ranges::find_if(present, std::bind_front(same_name, name));
      if (found == present.end())
        refuse("{} has no column {} to keep. It has {}", place, list_of_names({name}),
               list_of_names(present));
      kept.emplace(name, *found);
      std::erase(choice.unused, *found);
    }
  }

  Row operator()(const OrderedJson& record, std::string place) {
    Row row{.place = std::move(place)};
    for (const auto& [name, column] : kept) row.kept[name] = member(record, column);
    if (!record.is_object()) {
      // This refuses if any other role is required.
      if (!record.is_null() && !std::exchange(takes_lone_values_, true))
        choose_columns({}, {columns_.begin() + 1, columns_.end()}, trained_, row.place);
      row.values[columns_.front().role] = record;
      return row;
    }
    for (const Column& column : columns_) {
      const auto names = choice.roles.find(column.role);
      if (names == choice.roles.end()) continue;
      const bool is_required = column.need <= Column::kRequiredOrLast;
      if (is_required && names->second.size() == 1 && !record.empty() &&
          !record.contains(names->second[0]))
        row.reject(fmt::format("this row has no field {}", list_of_names(names->second)));
      OrderedJson value = names->second.size() == 1 ? member(record, names->second[0])
                          : column.takes_flags      ? flagged(record, names->second, row)
                          : column.gathers          ? gathered(record, names->second)
                                                    : joined_text(record, names->second, row);
      if (is_required || !is_empty_value(value)) row.values[column.role] = std::move(value);
    }
    return row;
  }

  ColumnChoice choice;
  std::map<std::string, std::string> kept;  // the file's spelling of each name

 private:
  static OrderedJson gathered(const OrderedJson& record, const Names& names) {
    OrderedJson list;
    for (const std::string& name : names) {
      for (const OrderedJson& item : member(record, name)) {  // one value, or a list
        if (!is_empty_value(item)) list.push_back(item);
      }
    }
    return list;
  }

  // Null, for a row with no answer, if one of them has -1 or N/A.
  static OrderedJson flagged(const OrderedJson& record, const Names& names, const Row& row) {
    OrderedJson list = OrderedJson::array();
    for (const std::string& name : names) {
      const OrderedJson& value = member(record, name);
      const std::optional<bool> flag = flag_in(value);
      if (!flag && is_unknown_flag(value)) return nullptr;
      if (!flag) {
        row.reject(fmt::format("{} holds {}, and a column for one label holds 0 or 1",
                               list_of_names({name}), valid_utf8(value.dump().substr(0, 60))));
      }
      if (*flag) list.push_back(name);
    }
    return list;
  }

  static OrderedJson joined_text(const OrderedJson& record, const Names& names, const Row& row) {
    std::string text;
    for (const std::string& name : names) {
      const OrderedJson& value = member(record, name);
      if (value.is_structured()) {
        row.reject(fmt::format("{} holds a JSON {}, and only texts can be joined",
                               list_of_names({name}), value.type_name()));
      }
      if (is_empty_value(value)) continue;
      text += text.empty() ? "" : "\n";
      text += value.is_string() ? value.get<std::string>() : value.dump();
    }
    return text;
  }

  Columns columns_;
  Roles trained_;
  bool takes_lone_values_ = false;
};

// Enough of a column's values to tell labels from ids, dates, remarks and constants.
class ColumnValues {
 public:
  void add(const OrderedJson& value) {
    is_ever_clear_ |= flag_in(value) == false;
    if (is_empty_value(value)) return;
    const std::string text = value.is_string() ? value.get<std::string>() : value.dump();
    ++count_;
    if (!flag_in(value) && !is_unknown_flag(value)) ++other_than_flags_;
    is_ever_set_ |= flag_in(value) == true;
    distinct_.insert(std::hash<std::string>()(text));
    has_fraction_ |= std::fmod(number_in_text(text).value_or(0), 1) != 0;
    static const Splitter date(R"(^\d+[-/.]\d+[-/.]\d+)", Splitter::kDropGaps);
    if (std::exchange(are_dates_, false)) date.split(text, [&](auto) { are_dates_ = true; });
  }

  bool could_be_labels() const {
    return distinct_.size() > 1 && !are_dates_ &&
           (has_fraction_ || 10 * distinct_.size() < 9 * count_);
  }
  // A few slips leave it a column of flags, so that the error can name their rows.
  bool are_flags() const {
    return 10 * other_than_flags_ <= count_ && is_ever_set_ && is_ever_clear_;
  }

 private:
  std::set<size_t> distinct_;
  size_t count_ = 0, other_than_flags_ = 0;
  bool has_fraction_ = false, are_dates_ = true;
  bool is_ever_set_ = false, is_ever_clear_ = false;
};

LabelCandidates possible_labels(const DataFile& file, const DataConfig& config, Fields fields,
                                Names names) {
  std::map<std::string, ColumnValues> columns;
  fields.needed = names;
  for (Records records(file, config, fields); records.next();) {
    for (const std::string& name : names) columns[name].add(member(records.row(), name));
  }
  const auto has_flags = [&](const std::string& name) { return columns[name].are_flags(); };
  const auto cannot_be = [&](const std::string& name) { return !columns[name].could_be_labels(); };
  std::erase_if(names,
                [&](const std::string& name) { return cannot_be(name) && !has_flags(name); });
  // Two such columns could as well be rival labels.
  if (names.size() > 2 && std::ranges::all_of(names, has_flags)) return {names, true};
  std::erase_if(names, cannot_be);
  return {names};
}

// Each line of a text, without holding more than one block of it.
class LineReader {
 public:
  LineReader(const DataFile& file, const DataConfig& config)
      : reader_(file.path, config.encoding) {}

  std::optional<std::string> next() {
    size_t end = text_.find('\n', done_);
    while (end == std::string::npos) {
      text_.erase(0, std::exchange(done_, 0));
      const size_t searched = text_.size();
      if (!reader_.read_more(text_))
        return text_.empty() ? std::nullopt : std::optional(std::exchange(text_, ""));
      end = text_.find('\n', searched);
    }
    const size_t begin = std::exchange(done_, end + 1);
    return text_.substr(begin, end - begin);
  }

 private:
  TextReader reader_;
  std::string text_;
  size_t done_ = 0;
};

RowStream stream_lines(const DataFile& file, const DataConfig& config, const Columns& columns) {
  return {.next = [lines = std::make_shared<LineReader>(file, config), name = file.path.string(),
                   make = RowMaker({}, columns, config, ""),
                   number = int64_t{0}]() mutable -> std::optional<Row> {
    check_for_stop();
    const std::optional<std::string> line = lines->next();
    if (!line) return std::nullopt;
    return make(*line, fmt::format("{}:{}", name, ++number));
  }};
}

enum class CellKind { kMissing, kNumber, kBool, kText };

CellKind kind_of_cell(const OrderedJson& value) {
  constexpr std::array kMarks = {"", "nan", "na", "n/a", "#n/a", "<na>", "null"};
  const std::string cell = value.is_string() ? bare_cell(value.get<std::string>()) : "";
  if (std::ranges::count(kMarks, cell) > 0) return CellKind::kMissing;
  if (cell == "true" || cell == "false") return CellKind::kBool;
  return number_in_cell(cell) ? CellKind::kNumber : CellKind::kText;
}

}  // namespace

std::optional<double> number_in_cell(std::string_view cell) {
  const std::string bare = bare_cell(cell);
  if (bare == "true" || bare == "false") return bare == "true" ? 1 : 0;
  const bool is_negative = bare.starts_with('-');
  const std::string digits = bare.substr(is_negative || bare.starts_with('+') ? 1 : 0);
  const bool is_padded =
      digits.starts_with('0') && std::isdigit(static_cast<uint8_t>(digits[1])) != 0;
  const std::optional<double> size = number_in_text(digits);
  if (!size || is_padded || digits.starts_with('-')) return std::nullopt;
  return is_negative ? -*size : *size;
}

RowStream with_typed_columns(const RowStream& table) {
  std::vector<Row> rows;
  std::map<std::string, std::set<CellKind>> kinds;  // by role
  while (std::optional<Row> row = table.next()) {
    for (const auto& cell : row->values.items())
      kinds[cell.key()].insert(kind_of_cell(cell.value()));
    rows.push_back(*std::move(row));
  }
  for (auto& [role, found] : kinds) {
    found.erase(CellKind::kMissing);
    if (found.size() != 1 || found.contains(CellKind::kText)) continue;
    for (Row& row : rows) {
      if (kind_of_cell(member(row.values, role)) == CellKind::kMissing) row.values[role] = nullptr;
      row.typed.push_back(role);
    }
  }
  return {table.columns, stream_rows(std::move(rows)).next};
}

std::string Row::text(const char* role) const {
  const OrderedJson& value = member(values, role);
  if (value.is_structured())
    reject(fmt::format("the {} is a JSON {}, and not text", role, value.type_name()));
  if (value.is_null()) return "";
  return value.is_string() ? value.get<std::string>() : value.dump();
}

void Row::reject(const std::string& cause) const { refuse("{}: {}", place, cause); }

Names columns_of(const DataFile& file, const DataConfig& config, const Names& sought) {
  FieldNames fields;
  for (Records records(file, config, {.names = sought, .optional = true}); records.next();) {
    fields.add(records.row(), records.place());
    if (file.format != "json" && !fields.names.empty()) break;  // all rows of a table are alike
  }
  return fields.names;
}

static RowStream stream_as_written(const DataFile& file, const DataConfig& config,
                                   const Columns& columns) {
  const std::string name = file.path.string();
  if (file.holds_ids()) refuse("{} holds token ids, and this needs rows of text", name);
  if (!file.holds_rows()) return stream_lines(file, config, columns);
  Fields fields{.names = names_to_look_for(
                    columns, config.roles.empty() ? config.preferred_roles : config.roles),
                .optional = true};
  if (!std::filesystem::is_regular_file(file.path)) {  // a pipe can be read only once
    OrderedJson all = OrderedJson::array();
    for (Records records(file, config, fields); records.next();) all.push_back(records.row());
    return stream_rows(std::move(all), config, columns);
  }
  const Names present = columns_of(file, config, fields.names);
  RowMaker make(
      present,
      config.roles.empty() ? preferring(config.preferred_roles, present, columns) : columns, config,
      name, [&](const Names& names) { return possible_labels(file, config, fields, names); });
  for (const auto& [role, names] : make.choice.roles)
    fields.needed.insert(fields.needed.end(), names.begin(), names.end());
  for (const auto& kept : make.kept) fields.needed.push_back(kept.second);
  return {make.choice,
          [make, records = std::make_shared<Records>(file, config, fields),
           folder = file.path.parent_path()]() mutable -> std::optional<Row> {
            if (!records->next()) return std::nullopt;
            Row row = make(records->row(), records->place());
            row.folder = folder;
            return row;
          }};
}

// Where columns are kept, a table gives its cells with their own line ends. The model still reads
// the text that it would have without that.
RowStream stream_rows(const DataFile& file, const DataConfig& config, const Columns& columns) {
  RowStream stream = stream_as_written(file, config, columns);
  if (config.kept.empty() || !(file.format == "csv" || file.format.starts_with("tsv")))
    return stream;
  stream.next = [next = std::move(stream.next)] {
    std::optional<Row> row = next();
    if (!row) return row;
    for (OrderedJson& value : row->values) {
      if (value.is_string()) value = with_plain_line_ends(value.get_ref<const std::string&>());
    }
    return row;
  };
  return stream;
}

RowStream stream_rows(OrderedJson records, const DataConfig& config, const Columns& columns) {
  FieldNames fields;
  for (const OrderedJson& record : records) fields.add(record, "the input");
  RowMaker make(fields.names, columns, config, "the input");
  return {make.choice,
          [make, all = std::make_shared<OrderedJson>(std::move(records)),
           index = size_t{0}]() mutable -> std::optional<Row> {
            if (index == all->size()) return std::nullopt;
            std::string place = fmt::format("row {}", index);
            return make((*all)[index++], std::move(place));
          }};
}

RowStream stream_rows(std::vector<Row> rows) {
  return {.next = [all = std::make_shared<std::vector<Row>>(std::move(rows)),
                   index = size_t{0}]() mutable -> std::optional<Row> {
    if (index == all->size()) return std::nullopt;
    return std::move((*all)[index++]);
  }};
}

DataFiles identify_rows(const Paths& files, DataConfig config) {
  config.text_field.clear();
  return identify(files, config);
}

std::string comparable(std::string_view text) {
  const std::string valid = valid_utf8(text);
  uint8_t* mapped = nullptr;
  const auto size = utf8proc_map(
      reinterpret_cast<const uint8_t*>(valid.data()), std::ssize(valid), &mapped,
      static_cast<utf8proc_option_t>(  // NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange):
                                       // flags
          UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE));
  const std::unique_ptr<uint8_t, void (*)(void*)> owner(mapped, std::free);
  check(size >= 0, "utf8proc: {}", utf8proc_errmsg(size));
  std::string result;
  bool after_space = false;
  for (const uint8_t byte : std::span(mapped, size)) {
    const bool is_space = std::isspace(byte) != 0;
    if (!is_space && after_space && !result.empty()) result += ' ';
    if (!is_space) result += static_cast<char>(byte);
    after_space = is_space;
  }
  return result;
}

}  // namespace tapeformer
