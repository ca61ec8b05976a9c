#include "train/data/documents.h"

#include <algorithm>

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

}  // namespace

std::optional<Piece> DocumentReader::next() {
  for (; index_ < files_.size(); ++index_) {
    check_for_stop();
    std::optional<Piece> piece = files_[index_].holds_rows() ? next_record() : next_part();
    if (piece) {
      file_has_text_ = true;
      return piece;
    }
    if (!std::exchange(file_has_text_, false)) ++tally_.empty_files;
    records_.reset();
    reader_.reset();
  }
  return std::nullopt;
}

std::optional<Piece> DocumentReader::next_record() {
  if (!records_) {
    const Fields fields{
        config_.text_field.empty() ? std::vector<std::string>{"text"} : config_.text_field,
        "data.text_field"};
    records_.emplace(files_[index_], config_, fields);
  }
  while (records_->next()) {
    std::string text = records_->text(0).value_or("");
    ++(text.empty() ? tally_.rows_left_out : tally_.rows);
    if (!text.empty())
      return Piece{std::move(text), true, &files_[index_].path, records_->line(), true};
  }
  return std::nullopt;
}

std::optional<Piece> DocumentReader::next_part() {
  if (!reader_) {
    reader_.emplace(files_[index_].path, config_.encoding, config_.as_format_1);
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
