#include "train/engine/zero_shot_rows.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <string_view>
#include <utility>

#include "train/data/listing.h"
#include "train/data/records.h"
#include "train/data/rows.h"
#include "train/io/progress.h"
#include "train/tokenizers/unicode.h"

namespace tapeformer {
namespace {

constexpr const char* kZeroShotKinds =
    "A task's rows have context and continuation; or context, choices and gold; or sentence_good "
    "and sentence_bad";

const Names& zero_shot_fields() {
  static const Names names = {"context", "continuation",  "choices",
                              "gold",    "sentence_good", "sentence_bad"};
  return names;
}

// Removes what follows a backslash in a Python string, such as n or x7f, and gives its character.
std::optional<std::string> take_python_escape(std::string_view& text) {
  if (text.empty()) return std::nullopt;
  const char kind = text.front();
  text.remove_prefix(1);
  if (const size_t found = std::string_view("\\'\"nrt").find(kind); found != std::string::npos)
    return std::string(1, "\\'\"\n\r\t"[found]);
  const size_t digits = kind == 'x' ? 2 : kind == 'u' ? 4 : kind == 'U' ? 8 : 0;
  if (digits == 0 || digits > text.size()) return std::nullopt;
  uint32_t code = 0;
  const std::string hex(text.substr(0, digits));
  const char* end = std::from_chars(hex.data(), hex.data() + digits, code, 16).ptr;
  if (end != hex.data() + digits || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000))
    return std::nullopt;
  text.remove_prefix(digits);
  return to_utf8(code);
}

// The texts in ['a', "it's"], as pandas writes a list into CSV, or in NumPy's ['a' "it's"]. Null if
// it is anything else.
OrderedJson python_list_in(std::string_view text) {
  if (!text.starts_with('[') || !text.ends_with(']')) return {};
  text.remove_prefix(1);
  OrderedJson list = OrderedJson::array();
  while (true) {
    text.remove_prefix(text.find_first_not_of(", \n"));
    if (text == "]") return list;
    const char quote = text.front();
    if (quote != '\'' && quote != '"') return {};
    std::string item;
    for (text.remove_prefix(1); !text.starts_with(quote);) {
      if (text.empty()) return {};
      std::optional<std::string> next(text.substr(0, 1));
      text.remove_prefix(1);
      if (next == "\\") next = take_python_escape(text);
      if (!next) return {};
      item += *next;
    }
    text.remove_prefix(1);
    list.push_back(item);
  }
}

// A table's cell holds a list as text.
OrderedJson list_in_cell(const std::string& cell, const std::string& place) {
  if (OrderedJson::accept(cell)) return parse_ordered_json(cell, place);
  return python_list_in(without_leading_space(without_trailing_space(cell)));
}

std::vector<std::string> choices_of(const Row& row) {
  OrderedJson list = member(row.values, "choices");
  if (list.is_string()) list = list_in_cell(list.get<std::string>(), row.place);
  const auto is_text = [](const OrderedJson& item) { return item.is_string() || item.is_number(); };
  if (!list.is_array() || list.size() < 2 || !std::all_of(list.begin(), list.end(), is_text))
    row.reject(R"(choices must be a list of two or more texts, such as ["yes", "no"])");
  std::vector<std::string> choices;
  for (const OrderedJson& item : list)
    choices.push_back(item.is_string() ? item.get<std::string>() : item.dump());
  return choices;
}

size_t gold_of(const Row& row, size_t choices) {
  const std::string text =
      member(row.values, "gold").is_structured() ? std::string() : row.text("gold");
  const double gold =
      number_in_text(std::string(without_leading_space(without_trailing_space(text)))).value_or(-1);
  if (gold < 0 || gold >= static_cast<double>(choices) || gold != std::floor(gold)) {
    row.reject(fmt::format("gold must be the index of the right choice, from 0 to {}, and not {}",
                           choices - 1, valid_utf8(row.values.at("gold").dump().substr(0, 40))));
  }
  return static_cast<size_t>(gold);
}

std::string filled_text(const Row& row, const char* field) {
  std::string text = row.text(field);
  if (is_blank(text)) row.reject(fmt::format("the {} is empty", field));
  return text;
}

ZeroShotRow zero_shot_row_of(const OrderedJson& record, const std::string& place) {
  Row row{.values = OrderedJson::object(), .place = place};
  Names present;
  for (auto field = record.begin(); record.is_object() && field != record.end(); ++field) {
    present.push_back(field.key());
    for (const std::string& name : zero_shot_fields()) {
      if (!same_name(field.key(), name)) continue;
      if (row.values.contains(name)) row.reject(fmt::format("two fields are called {}", name));
      row.values[name] = field.value();
    }
  }
  const auto has = [&](const auto&... fields) { return (row.values.contains(fields) && ...); };
  if (has("context", "choices", "gold")) {
    std::vector<std::string> choices = choices_of(row);
    const size_t gold = gold_of(row, choices.size());
    return {ZeroShotRow::kChoices, place, row.text("context"), std::move(choices), gold};
  }
  if (has("context", "continuation")) {
    std::string text = filled_text(row, "continuation");
    if (text.starts_with(' ')) text.erase(0, 1);  // it has the joining space already
    return {ZeroShotRow::kContinuation, place, row.text("context"), {text}};
  }
  if (has("sentence_good", "sentence_bad")) {
    return {.kind = ZeroShotRow::kSentencePair,
            .place = place,
            .answers = {filled_text(row, "sentence_good"), filled_text(row, "sentence_bad")}};
  }
  row.reject(fmt::format("this row has {}. {}",
                         present.empty() ? "no fields" : list_of_names(present), kZeroShotKinds));
}

void add_zero_shot_row(const OrderedJson& record, const std::string& place,
                       std::vector<ZeroShotRow>& rows) {
  if (record.is_null()) return;  // a blank row
  rows.push_back(zero_shot_row_of(record, place));
  if (rows.back().kind != rows.front().kind) {
    refuse("{}: this row is not of the same kind as {}. Score each kind as a task of its own",
           place, rows.front().place);
  }
}

// Parquet stores each column apart, and must be told which to read.
Fields zero_shot_fields_in(const DataFile& file, const DataConfig& config) {
  Fields fields{.names = zero_shot_fields(), .optional = true};
  if (file.format != "Parquet") return fields;
  for (const std::string& column : columns_of(file, config, fields.names)) {
    const auto is_it = [&](const std::string& name) { return same_name(column, name); };
    if (std::ranges::any_of(fields.names, is_it)) fields.needed.push_back(column);
  }
  return fields;
}

}  // namespace

std::vector<ZeroShotRow> read_zero_shot_rows(const std::filesystem::path& path,
                                             const DataConfig& config) {
  if (path.empty()) refuse("the path of a task cannot be empty");
  const FileListing listing({path}, config, DataKind::kRows);
  std::vector<ZeroShotRow> rows;
  for (const DataFile& file : identify_rows(listing.files, config)) {
    if (!file.holds_rows()) {
      refuse(
          "{} is not named as a file of rows, such as .jsonl, .csv or .parquet. If it is one, set "
          "data.format to json, csv or tsv",
          file.path.string());
    }
    for (Records records(file, config, zero_shot_fields_in(file, config)); records.next();)
      add_zero_shot_row(records.row(), records.place(), rows);
  }
  if (!listing.what_was_skipped().empty())
    note(valid_utf8("task: " + path.string() + listing.what_was_skipped()));
  if (rows.empty()) refuse("{} has no rows. {}", path.string(), kZeroShotKinds);
  return rows;
}

std::vector<ZeroShotRow> zero_shot_rows_of(const OrderedJson& records) {
  std::vector<ZeroShotRow> rows;
  for (size_t i = 0; i < records.size(); ++i)
    add_zero_shot_row(records[i], fmt::format("row {}", i), rows);
  if (rows.empty()) refuse("the task has no rows. {}", kZeroShotKinds);
  return rows;
}

}  // namespace tapeformer
