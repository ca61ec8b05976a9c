#include "train/data/conll.h"

#include <algorithm>
#include <iterator>
#include <sstream>

#include "train/io/text.h"

namespace tapeformer {

bool is_entity_tag(std::string_view tag) {
  return tag == "O" || (tag.size() > 2 && tag[1] == '-' &&
                        std::string_view("BIESLU").find(tag[0]) != std::string::npos);
}

std::vector<Row> parse_conll(std::string_view text, const std::string& name) {
  std::vector<Row> sentences;
  bool is_open = false;
  int64_t number = 0;
  std::string lines(text);
  std::ranges::replace(lines, '\r', '\n');  // CRLF is LF already, so this is an old Mac's line end
  for (const std::string& line : split_lines(lines)) {
    std::istringstream stream(line);
    const std::vector<std::string> cells{std::istream_iterator<std::string>(stream), {}};
    ++number;
    if (cells.empty() || cells.front() == "-DOCSTART-") {
      is_open = false;
      continue;
    }
    if (cells.size() < 2 || !is_entity_tag(cells.back())) {
      if (!is_open && line.starts_with('#')) continue;  // a comment, where "#tag O" is a word
      refuse(
          "{}:{}: a line of CoNLL has a word first, and last a tag such as O, B-PER or I-PER. This "
          "one is {}",
          name, number, Json(valid_utf8(line.substr(0, 80))).dump());
    }
    if (!std::exchange(is_open, true))
      sentences.emplace_back().place = fmt::format("{}:{}", name, number);
    sentences.back().values["words"].push_back(cells.front());
    sentences.back().values["tags"].push_back(cells.back());
  }
  return sentences;
}

}  // namespace tapeformer
