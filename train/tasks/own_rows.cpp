#include "train/tasks/own_rows.h"

#include <algorithm>

#include "train/data/listing.h"
#include "train/data/records.h"
#include "train/data/row_source.h"
#include "train/tasks/dialogue.h"

namespace tapeformer {
namespace {

// "prompt" is the first.
Names prompt_roles() {
  Names roles;
  for (const Column& column : chat_columns({}, false)) roles.push_back(column.role);
  return roles;
}

Columns own_columns(const TaskKind& kind, const DataConfig& config) {
  Columns columns;
  if (kind.prompt != TaskKind::kNoPrompt) {
    columns = chat_columns(config, false);
    Column& prompt = columns.front();
    // Beside "prompt", the "messages" of preference data repeat the chosen answer.
    prompt.usual.insert(prompt.usual.begin(), {"prompt"});
    if (kind.prompt == TaskKind::kOptionalPrompt) {
      prompt.need = Column::kOptional;
      std::erase(prompt.usual, Names{"text"});
      std::erase(prompt.usual, Names{"source"});
    }
  }
  for (const std::string& name : kind.columns)
    columns.push_back({.role = name, .key = "the header", .usual = {{name}}});
  return columns;
}

// A row that lacks an optional value stays, and one that lacks its file's prompt is left out.
RowStream with_needed_roles(const RowStream& rows, const Columns& columns) {
  const bool has_prompt = rows.columns.roles.contains("prompt");
  return {rows.columns, [next = rows.next, columns, has_prompt] {
            std::optional<Row> row = next();
            if (!row || row->values.empty()) return row;
            for (const Column& column : columns) {
              if (column.need != Column::kOptional || !member(row->values, column.role).is_null())
                continue;
              row->values.erase(column.role);
              if (column.role == "prompt" && has_prompt) row->values["prompt"] = nullptr;
            }
            return row;
          }};
}

RowStream stream_own_rows(const TaskKind& kind, const DataFile& file, const DataConfig& config) {
  Columns columns = own_columns(kind, config);
  RowStream rows = stream_rows(file, config, columns);
  if (kind.keeps_other_columns && !rows.columns.unused.empty()) {
    if (!std::filesystem::is_regular_file(file.path))
      refuse("{} is read twice, so it cannot be a pipe. Save it as a file", file.path.string());
    for (const std::string& name : rows.columns.unused) {
      if (std::ranges::count(columns, name, &Column::role) == 0)
        columns.push_back({.role = name, .named = {name}, .need = Column::kOptional});
    }
    rows = stream_rows(file, config, columns);
  }
  const bool is_table = file.format == "csv" || file.format.starts_with("tsv");
  return with_needed_roles(is_table ? with_typed_columns(rows) : rows, columns);
}

}  // namespace

OpenSource own_row_reader(const TaskKind& kind) {
  RowRules rules{.more_text = kChatLayoutText};
  if (kind.prompt != TaskKind::kNoPrompt) rules.only_in_copies = prompt_roles();
  for (const std::string& name : kind.columns) {
    if (name.empty() || std::ranges::count(kind.columns, name) > 1 ||
        std::ranges::count(rules.only_in_copies, name) > 0)
      refuse("the columns of the objective '{}' need names that differ", kind.name);
  }
  return [kind, rules](const Paths& /*paths*/, const Paths& files, const DataConfig& config) {
    return std::make_shared<RowSource>(
        identify_rows(files, config), config,
        [&](const DataFile& file) { return stream_own_rows(kind, file, config); }, rules);
  };
}

RowFields fields_of(const Row& row) {
  RowFields fields;
  for (const auto& [name, value] : row.values.items()) {
    Field& field = fields[name];
    field = {value.is_string() ? value.get<std::string>() : value.dump(), !value.is_string()};
    if (value.is_number() || value.is_boolean() || std::ranges::count(row.typed, name) > 0)
      field.number = number_in_cell(field.text);
  }
  return fields;
}

OrderedJson value_of_field(const Field& field) {
  return field.is_json && !field.number ? parse_ordered_json(field.text, "answer")
                                        : OrderedJson(field.text);
}

Row prompt_row(const RowFields& fields) {
  Row row{.values = OrderedJson::object()};
  for (const std::string& role : prompt_roles()) {
    if (fields.contains(role)) row.values[role] = value_of_field(fields.at(role));
  }
  return row;
}

// Whatever is wrong with the data, the reader that is chosen will say.
bool holds_chats(const DataConfig& config) {
  if (config.pair_field) return config.pair_field != "none";
  std::optional<Row> row;
  try {
    const DataFiles files =
        identify_rows(FileListing(config.path, config, DataKind::kRunningText).files, config);
    if (files.empty() || !files[0].holds_rows() || !std::filesystem::is_regular_file(files[0].path))
      return false;
    const RowStream rows = stream_rows(files[0], config, chat_columns(config, true));
    if (rows.columns.roles.contains("completion")) return true;
    do {
      row = rows.next();
    } while (row && member(row->values, "prompt").is_null());
  } catch (const InputError&) {
    return false;
  }
  try {
    return row && dialogue_of(*row).size() > 1;
  } catch (const InputError&) {
    return true;  // they are messages, although faulty
  }
}

}  // namespace tapeformer
