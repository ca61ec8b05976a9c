#include "train/data/documents.h"

#include <algorithm>

#include "train/data/rows.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

constexpr size_t kLongestPiece = 256 << 10;

bool is_space(char byte) { return std::isspace(static_cast<uint8_t>(byte)) != 0; }

// No pre-tokenizer's word runs on over a lone space, or past a lone line end. Text with neither is
// cut between two characters.
size_t place_to_cut(std::string_view text) {
  for (const char gap : {' ', '\n'}) {
    for (size_t i = kLongestPiece - 1; i > kLongestPiece / 2; --i) {
      if (text[i] == gap && !is_space(text[i - 1]) && !is_space(text[i + 1]))
        return gap == ' ' ? i : i + 1;
    }
  }
  size_t place = kLongestPiece;
  while (!starts_character(text[place])) --place;
  return place;
}

Fields text_fields(const DataConfig& config) {
  return {config.text_field.empty() ? std::vector<std::string>{"text"} : config.text_field,
          "data.text_field"};
}

}  // namespace

bool has_text_column(const DataFile& file, const DataConfig& config) {
  Fields fields = text_fields(config);
  fields.optional = true;
  for (Records records(file, config, fields); records.next();) {
    if (records.row().is_null()) continue;
    return records.row().is_string() ||
           std::ranges::any_of(
               fields.names, [&](const std::string& name) { return records.row().contains(name); });
  }
  return false;
}

std::optional<Piece> DocumentReader::next() {
  for (; index_ < files_.size(); ++index_) {
    check_for_stop();
    std::optional<Piece> piece = files_[index_].holds_rows() ? next_record() : next_part();
    if (piece) {
      file_has_text_ = true;
      return piece;
    }
    if (!std::exchange(file_has_text_, false)) ++counts_.empty_files;
    records_.reset();
    reader_.reset();
  }
  return std::nullopt;
}

std::optional<Piece> DocumentReader::next_record() {
  if (!records_) {
    const Fields fields = text_fields(config_);
    records_.emplace(files_[index_], config_, fields);
    fields_not_met_ = {fields.names.begin(), fields.names.end()};
    if (files_[index_].format == "Parquet") {  // whose rows bring only the columns asked for
      for (const std::string& name : columns_of(files_[index_], config_, fields.names))
        meet_column(name);
    }
  }
  while (records_->next()) {
    const OrderedJson& row = records_->row();
    for (auto field = row.begin(); row.is_object() && field != row.end(); ++field)
      meet_column(field.key());
    std::string text = text_of_record();
    ++(text.empty() ? counts_.rows_left_out : counts_.rows);
    if (!text.empty())
      return Piece{std::move(text), true, &files_[index_].path, records_->line(), true};
  }
  if (!fields_not_met_.empty() && fields_not_met_.size() < config_.text_field.size()) {
    refuse("{}: no row has the field {}, which data.text_field names", files_[index_].path.string(),
           list_of_names({fields_not_met_.begin(), fields_not_met_.end()}));
  }
  return std::nullopt;
}

void DocumentReader::meet_column(const std::string& name) {
  constexpr size_t kMostColumns = 100;
  const auto is_this = [&](const std::string& wanted) {
    return name == wanted || same_name(name, wanted);
  };
  if (name.empty() || unused_columns_.size() == kMostColumns || unused_columns_.contains(name) ||
      std::ranges::any_of(text_fields(config_).names, is_this))
    return;
  unused_columns_.insert(name);
}

// Several fields are joined by line breaks. A row may lack some of them, such as its title.
std::string DocumentReader::text_of_record() {
  const std::vector<std::string>& names = config_.text_field;
  const auto is_present = [&](const std::string& name) { return records_->row().contains(name); };
  if (std::ranges::none_of(names, is_present)) return records_->text(0).value_or("");
  std::string text;
  for (size_t i = 0; i < names.size(); ++i) {
    if (!is_present(names[i])) continue;
    fields_not_met_.erase(names[i]);
    const std::string part = records_->text(i).value_or("");
    text += (text.empty() || part.empty() ? "" : "\n") + part;
  }
  return text;
}

std::optional<Piece> DocumentReader::next_part() {
  if (!reader_) {
    reader_.emplace(files_[index_].path, config_.encoding);
    ahead_ = {.file = &files_[index_].path};
  }
  while (ahead_.text.size() <= kLongestPiece && reader_->read_more(ahead_.text)) {
  }
  if (ahead_.text.empty()) return std::nullopt;
  const size_t cut =
      ahead_.text.size() > kLongestPiece ? place_to_cut(ahead_.text) : ahead_.text.size();
  Piece piece = std::exchange(ahead_, {ahead_.text.substr(cut), false, ahead_.file, ahead_.line});
  piece.text.resize(cut);
  ahead_.line += std::ranges::count(piece.text, '\n');
  return piece;
}

}  // namespace tapeformer
