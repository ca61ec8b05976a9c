#include "train/data/records.h"

#include "train/io/progress.h"
#include "train/tokenizers/unicode.h"

namespace tapeformer {

std::map<std::string, OpenRows>& row_formats() {
  static std::map<std::string, OpenRows> formats = {{"json", open_json_rows},
                                                    {"csv", open_table_rows},
                                                    {"tsv", open_table_rows},
                                                    {"tsv_unquoted", open_table_rows},
                                                    {"Parquet", open_parquet_rows}};
  return formats;
}

Records::Records(const DataFile& file, const DataConfig& config, Fields fields)
    : name_(file.path.string()),
      fields_(std::move(fields)),
      reader_(row_formats().at(file.format)(file, config, fields_)) {}

bool Records::next() {
  check_for_stop();
  std::optional<OrderedJson> row = reader_->next();
  if (row) row_ = std::move(*row);
  return row.has_value();
}

const OrderedJson& Records::value(size_t index) const {
  // In ["one", "two"], each row is its own only field.
  if (row_.is_null() || (row_.is_string() && fields_.names.size() == 1)) return row_;
  const std::string& name = fields_.names[index];
  if (const auto found = row_.find(name); found != row_.end()) return *found;
  std::vector<std::string> present;
  if (row_.is_object()) {
    for (const auto& entry : row_.items()) present.push_back(entry.key());
  }
  refuse(
      "{}: there is no text under \"{}\". The row has {}. Name the field in {}, or set "
      "data.format to text for the raw file",
      place(), name, present.empty() ? "no fields" : list_of_names(present), fields_.keys);
}

std::optional<std::string> Records::text(size_t index) const {
  const OrderedJson& found = value(index);
  if (found.is_null()) return std::nullopt;
  if (!found.is_string()) {
    refuse(
        "{}: \"{}\" holds a JSON {}, and not text. Put it in quotes, or name another field in {}",
        place(), fields_.names[index], found.type_name(), fields_.keys);
  }
  return found.get<std::string>();
}

bool same_name(std::string_view a, std::string_view b) {
  const auto letters = [](std::string_view name) {
    std::string text = case_folded(without_trailing_space(without_leading_space(name)));
    std::erase_if(text, [](char byte) { return byte == ' ' || byte == '-' || byte == '_'; });
    return text;
  };
  return letters(a) == letters(b);
}

std::string list_of_names(const std::vector<std::string>& names) {
  constexpr size_t kMostNames = 40, kLongestName = 60;
  std::string list;
  for (size_t i = 0; i < std::min(names.size(), kMostNames); ++i)
    list += (i > 0 ? ", " : "") + Json(valid_utf8(names[i].substr(0, kLongestName))).dump();
  return list + (names.size() > kMostNames ? " and more" : "");
}

}  // namespace tapeformer
