// Rows of JSON: values that follow each other, as in JSON Lines, or the elements of an array. This
// only finds where each row ends, so that the JSON library never holds more than one.
//
// The library cannot find that itself in linear time. Its `stream >> row` has no limit on an
// object's fields, each of which it compares with all those before, and `parse` with a callback
// scans an array again after each object in it.

#include <algorithm>
#include <array>
#include <utility>

#include "train/data/records.h"

namespace tapeformer {
namespace {

class JsonRows : public RowReader {
 public:
  JsonRows(const DataFile& file, const DataConfig& config)
      : name_(file.path.string()), reader_(file.path, config.encoding) {}

  std::optional<OrderedJson> next() override {
    if (!find_row()) return std::nullopt;
    row_line_ = line_;
    const size_t size = row_size();
    const std::string_view row = std::string_view(text_).substr(done_, size);
    done_ += size;
    line_ += std::ranges::count(row, '\n');
    if (place_ != Place::kOutside) place_ = Place::kAfterElement;
    const std::string place = fmt::format("{}:{}", name_, row_line_);
    if (arrays_ > 1 && !row.starts_with('{'))
      refuse(R"({}: each line is a list. Give its items names, as in {{"text": ...}})", place);
    if (row.find("NaN") == row.npos && row.find("Infinity") == row.npos)
      return parse_ordered_json(row, place);
    return parse_ordered_json(with_null_for_non_finite(row), place);
  }

  int64_t line() const override { return row_line_; }

 private:
  enum class Place { kOutside, kBeforeElement, kAfterElement };  // of an array of rows

  // Whether there is a byte at `offset` from the first unused one. Reads more if need be.
  bool has(size_t offset) {
    while (done_ + offset >= text_.size()) {
      text_.erase(0, std::exchange(done_, 0));
      if (!reader_.read_more(text_)) return false;
    }
    return true;
  }

  // Passes white space, and the brackets and commas of an array. Returns false at the end.
  bool find_row() {
    for (; has(0); ++done_) {
      const char byte = text_[done_];
      if (byte == '\n') ++line_;
      if (byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n') continue;
      if (place_ == Place::kOutside) {
        if (byte != '[') return true;
        place_ = Place::kBeforeElement;
        ++arrays_;
      } else if (byte == ']') {
        place_ = Place::kOutside;
      } else if (place_ == Place::kBeforeElement) {
        return true;
      } else if (byte == ',') {
        place_ = Place::kBeforeElement;
      } else {
        refuse("{}:{}: this is not valid JSON: a comma or ] must follow a row", name_, line_);
      }
    }
    if (place_ != Place::kOutside)
      refuse("{}:{}: the JSON array has no closing ], so the file is cut short", name_, line_);
    return false;
  }

  // Up to the bracket or quote that closes the row. A string cannot pass the end of its line.
  size_t row_size() {
    int64_t depth = 0;
    bool in_string = false, escaped = false;
    size_t size = 0;
    for (; has(size); ++size) {
      if (size == kLongestRow) {
        refuse(
            "{}:{}: a row of JSON may be {} MiB long. Check that its brackets close, or put its "
            "records one on each line",
            name_, line_, kLongestRow >> 20);
      }
      const char byte = text_[done_ + size];
      if (in_string) {
        if (byte == '\n') break;
        in_string = escaped || byte != '"';
        escaped = !escaped && byte == '\\';
        if (!in_string && depth == 0) return size + 1;
      } else if (depth == 0 && size > 0 && (byte == ',' || byte == ']' || byte == '\n')) {
        break;  // after a bare value, such as null
      } else if (byte == '"') {
        in_string = true;
      } else if (byte == '{' || byte == '[') {
        ++depth;
      } else if ((byte == '}' || byte == ']') && --depth <= 0) {
        return size + 1;
      }
    }
    return size;
  }

  std::string name_;
  TextReader reader_;
  std::string text_;
  size_t done_ = 0;  // of `text_`
  int64_t line_ = 1, row_line_ = 0, arrays_ = 0;
  Place place_ = Place::kOutside;
};

}  // namespace

std::string with_null_for_non_finite(std::string_view row) {
  constexpr std::array<std::string_view, 3> kWords = {"NaN", "Infinity", "-Infinity"};
  std::string result;
  bool in_string = false;
  while (!row.empty()) {
    const auto word =
        std::ranges::find_if(kWords, [&](auto each) { return row.starts_with(each); });
    const bool replaced = !in_string && word != kWords.end();
    const size_t size = replaced ? word->size() : row[0] == '\\' ? 2 : 1;
    if (row[0] == '"') in_string = !in_string;
    result += replaced ? "null" : row.substr(0, size);
    row.remove_prefix(std::min(size, row.size()));
  }
  return result;
}

std::unique_ptr<RowReader> open_json_rows(const DataFile& file, const DataConfig& config,
                                          const Fields& /*fields*/) {
  return std::make_unique<JsonRows>(file, config);
}

}  // namespace tapeformer
