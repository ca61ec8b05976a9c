#include "train/data/documents.h"

#include <algorithm>

#include "train/io/json.h"

namespace tapeformer {
namespace {

constexpr size_t kLongestJsonLine = 16 << 20;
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

std::string extension_of(const std::filesystem::path& file) {
  std::string extension = file.extension();
  for (char& letter : extension)
    letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return extension == ".gz" ? extension_of(file.stem()) : extension;
}

bool is_jsonl(const std::filesystem::path& file) {
  return extension_of(file) == ".jsonl" || extension_of(file) == ".ndjson";
}

std::vector<std::string> JsonLines::next(const std::vector<std::string>& fields,
                                         std::string_view keys) {
  std::vector<std::string> texts;
  while (const std::optional<std::string_view> line = next_line()) {
    if (is_blank(*line)) continue;
    const std::string place = fmt::format("{}:{}", name_, line_);
    const Json record = parse_json(*line, place);
    for (const std::string& field : fields) {
      if (!member(record, field).is_string()) {
        refuse("{}: there is no text under \"{}\". Name the field in {}", place, field, keys);
      }
      texts.push_back(record.at(field));
    }
    break;
  }
  return texts;
}

std::optional<std::string_view> JsonLines::next_line() {
  ++line_;
  size_t end = text_.find('\n', done_);
  while (end == std::string::npos && text_.size() - done_ <= kLongestJsonLine) {
    const size_t searched = text_.erase(0, std::exchange(done_, 0)).size();
    if (!reader_.read_more(text_)) {
      if (text_.empty()) return std::nullopt;
      text_ += '\n';
    }
    end = text_.find('\n', searched);
  }
  if (end - done_ > kLongestJsonLine) {
    refuse("{}:{}: a line of JSONL may be {} MiB long", name_, line_, kLongestJsonLine >> 20);
  }
  const size_t begin = std::exchange(done_, end + 1);
  return std::string_view(text_).substr(begin, end - begin);
}

std::optional<Piece> DocumentReader::next() {
  for (; index_ < files_.size(); ++index_) {
    std::optional<Piece> piece =
        config_.text_field || is_jsonl(files_[index_]) ? next_record() : next_part();
    if (piece) return piece;
    records_.reset();
    reader_.reset();
  }
  return std::nullopt;
}

std::optional<Piece> DocumentReader::next_record() {
  if (!records_) records_.emplace(files_[index_], config_.encoding);
  while (true) {
    auto texts = records_->next({config_.text_field.value_or("text")}, "data.text_field");
    if (texts.empty()) return std::nullopt;
    if (!texts[0].empty())
      return Piece{std::move(texts[0]), true, &files_[index_], records_->line(), true};
  }
}

std::optional<Piece> DocumentReader::next_part() {
  if (!reader_) {
    reader_.emplace(files_[index_], config_.encoding);
    ahead_ = {.file = &files_[index_]};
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
