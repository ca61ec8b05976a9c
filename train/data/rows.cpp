#include "train/data/rows.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/random.h"
#include "train/data/records.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

using Chosen = std::vector<std::pair<const Column*, std::string>>;

std::vector<std::string> candidates_for(const Column& column) {
  return column.named ? std::vector{*column.named} : column.usual;
}

// The name of each of the columns among those of a record.
Chosen choose_columns(const Json& record, const Columns& columns, const std::string& place) {
  std::vector<std::string> all, left;
  for (const auto& entry : record.items()) all.push_back(entry.key());
  left = all;
  const auto take = [&](const std::string& name) {
    std::erase_if(left, [&](const std::string& other) {
      return other.empty() || case_folded(other) == case_folded(name);
    });
  };
  for (const Column& column : columns) take(column.named.value_or(""));
  Chosen chosen;
  for (const Column& column : columns) {
    std::vector<std::string> names = candidates_for(column);
    std::erase_if(names, [&](const std::string& name) {
      return std::ranges::count(column.named ? all : left, name) == 0;
    });
    if (names.empty() && !column.named && column.need == Column::kRequiredOrLast &&
        left.size() == 1)
      names = left;
    if (!names.empty()) {
      take(chosen.emplace_back(&column, names.front()).second);
    } else if (column.named || column.need != Column::kOptional) {
      refuse(
          "{} has no column for the {}: it has {}, and not {}. Name the column in {}, or add a "
          "header row if there is none",
          place, column.role, list_of_names(all), list_of_names(candidates_for(column)),
          column.key);
    }
  }
  return chosen;
}

Json as_record(const Json& row, const Columns& columns) {
  if (row.is_object()) return row;
  return {{candidates_for(columns.front()).front(), row}};
}

// Rows of JSON need not all have the same fields, so this looks at the first thousand.
Json fields_in(const DataFile& file, const DataConfig& config, const Columns& columns) {
  Fields fields{.optional = true};
  for (const Column& column : columns)
    std::ranges::copy(candidates_for(column), std::back_inserter(fields.names));
  Json seen = Json::object();
  Records records(file, config, fields);
  for (int row = 0; row < 1000 && records.next(); ++row) {
    if (!records.row().is_null()) seen.update(as_record(records.row(), columns));
  }
  return seen;
}

template <typename Visit>
void for_texts(const Json& value, const Visit& visit) {
  if (value.is_string()) visit(value.get_ref<const std::string&>());
  for (auto part = value.begin(); value.is_structured() && part != value.end(); ++part)
    for_texts(*part, visit);
}

}  // namespace

std::string Row::text(const char* role) const {
  const Json& value = member(values, role);
  if (value.is_structured())
    reject(fmt::format("the {} is a JSON {}, and not text", role, value.type_name()));
  if (value.is_null()) return "";
  return value.is_string() ? value.get<std::string>() : value.dump();
}

void Row::reject(const std::string& cause) const { refuse("{}: {}", place, cause); }

Row row_of(const Json& record, const Columns& columns, std::string place) {
  const Json whole = as_record(record, columns);
  Row row;
  for (const auto& [column, name] : choose_columns(whole, columns, place))
    row.values[column->role] = whole[name];
  row.place = std::move(place);
  return row;
}

DataFiles identify_rows(const Paths& files, DataConfig config) {
  config.text_field.clear();
  return identify(files, config);
}

RowFile read_rows(const DataFile& file, const DataConfig& config, const Columns& columns) {
  RowFile result;
  if (file.holds_ids())
    refuse("{} holds token ids, and this needs rows of text", file.path.string());
  if (!file.holds_rows()) {
    for (const std::string& line : split_lines(read_text(file.path, config.encoding)))
      result.rows.push_back(
          row_of(line, columns, fmt::format("{}:{}", file.path.string(), result.rows.size() + 1)));
    return result;
  }
  const Json present = fields_in(file, config, columns);
  if (present.empty()) return result;
  const Chosen chosen = choose_columns(present, columns, file.path.string());
  Fields fields;
  std::vector<std::string> said;
  for (const auto& [column, name] : chosen) {
    fields.names.push_back(name);
    said.push_back(fmt::format("{} from {}", column->role, list_of_names({name})));
  }
  result.columns = fmt::format("{}", fmt::join(said, ", "));
  for (Records records(file, config, fields); records.next();) {
    if (records.row().is_null()) continue;
    const Json record = as_record(records.row(), columns);
    Row& row = result.rows.emplace_back();
    row.place = records.place();
    row.folder = file.path.parent_path();
    for (const auto& [column, name] : chosen) {
      if (!record.contains(name) && column->need != Column::kOptional)
        row.reject(fmt::format("this row has no field {}", list_of_names({name})));
      if (!member(record, name).is_null() || column->need != Column::kOptional)
        row.values[column->role] = record[name];
    }
  }
  return result;
}

RowSource::RowSource(const DataFiles& files, const Read& read, const ClassOf& class_of,
                     std::string_view more_text) {
  Tally& tally = survey_.tally;
  std::set<std::string> columns;
  Alphabet alphabet;
  alphabet.add(more_text);
  int64_t characters = 0;
  for (const DataFile& file : files) {
    RowFile found = read(file);
    if (!found.columns.empty()) columns.insert(found.columns);
    if (found.rows.empty()) ++tally.empty_files;
    for (Row& row : found.rows) {
      const auto is_missing = [](const Json& value) {
        return value.is_null() || (value.is_string() && is_blank(value.get<std::string>()));
      };
      if (row.values.empty() || std::any_of(row.values.begin(), row.values.end(), is_missing)) {
        ++tally.rows_left_out;
        continue;
      }
      survey_.fingerprint = checksum(row.values.dump(), survey_.fingerprint);
      for_texts(row.values, [&](const std::string& text) {
        alphabet.add(text);
        characters += std::ranges::count_if(text, starts_character);
      });
      rows_.push_back(std::move(row));
    }
  }
  shuffle(class_of);
  survey_.units = tally.rows = std::ssize(rows_);
  survey_.alphabet = alphabet.text();
  description_ = fmt::format("{}, {}{}{}", describe(files), fmt::join(columns, " or "),
                             columns.empty() ? "" : ", ", tally.text(characters));
}

// The n rows of a class take the places (0.5, 1.5, ...) / n, so any stretch has its share of each.
void RowSource::shuffle(const ClassOf& class_of) {
  Random(0).fork("split").shuffle(std::span(rows_));
  if (!class_of) return;
  std::map<std::string, double> sizes, seen;
  for (const Row& row : rows_) ++sizes[class_of(row)];
  std::multimap<double, Row> placed;
  for (Row& row : rows_) {
    const std::string name = class_of(row);
    placed.emplace((seen[name]++ + 0.5) / sizes[name], std::move(row));
  }
  std::ranges::transform(placed, rows_.begin(),
                         [](auto& entry) { return std::move(entry.second); });
}

std::span<const Row> RowSource::of(const Split& split) {
  const auto* source = dynamic_cast<const RowSource*>(split.source.get());
  if (source == nullptr)
    refuse("this objective reads rows from files, and takes no ready-made examples");
  return std::span(source->rows_).subspan(split.begin, split.end - split.begin);
}

void RowSource::visit_texts(const Tokenizer::VisitText& visit) const {
  for (const Row& row : rows_) for_texts(row.values, [&](const std::string& text) { visit(text); });
}

Tokenizer RowSource::learn_bpe(int64_t end, int64_t size) const {
  std::vector<std::string_view> texts;
  for (const Row& row : std::span(rows_).first(end))
    for_texts(row.values, [&](const std::string& text) { texts.emplace_back(text); });
  return Tokenizer::bpe(train_bpe(texts, size));
}

}  // namespace tapeformer
