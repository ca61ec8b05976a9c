#include "train/data/conll.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <sstream>

#include "train/io/text.h"

namespace tapeformer {
namespace {

struct TaggedLine {
  int64_t number;
  bool starts_sentence;
  std::string text;
  Names cells;
};

Names cells_between_spaces(const std::string& line) {
  std::istringstream stream(line);
  return {std::istream_iterator<std::string>(stream), {}};
}

Names cells_between_tabs(const std::string& line) {
  Names cells;
  std::istringstream stream(line);
  for (std::string cell; std::getline(stream >> std::ws, cell, '\t');)
    cells.push_back(cell.substr(0, cell.find_last_not_of(' ') + 1));
  return cells;
}

std::string shown_line(const std::string& line) {
  return Json(valid_utf8(line.substr(0, 80))).dump();
}

std::vector<TaggedLine> tagged_lines(std::string_view text, const std::string& name) {
  std::vector<TaggedLine> found;
  bool is_open = false;
  int64_t number = 0;
  std::string lines(text);
  std::ranges::replace(lines, '\r', '\n');  // CRLF is LF already, so this is an old Mac's line end
  for (const std::string& line : split_lines(lines)) {
    Names cells = cells_between_spaces(line);
    ++number;
    if (cells.empty() || cells.front() == "-DOCSTART-") {
      is_open = false;
    } else if (cells.size() >= 2 && is_entity_tag(cells.back())) {
      found.push_back({number, !std::exchange(is_open, true), line, std::move(cells)});
    } else if (is_open || !line.starts_with('#')) {  // a comment, where "#tag O" is a word
      refuse(
          "{}:{}: a line of CoNLL has a word first, and last a tag such as O, B-PER or I-PER. This "
          "one is {}",
          name, number, shown_line(line));
    }
  }
  return found;
}

// Where the lines differ in their number of cells, only tabs part them, as in "New York\tB-LOC".
void even_out(std::vector<TaggedLine>& lines, const std::string& name) {
  const auto is_odd = [&](const TaggedLine& line) {
    return line.cells.size() != lines[0].cells.size() || line.cells.size() < 2;
  };
  const auto odd = std::ranges::find_if(lines, is_odd);
  if (odd == lines.end()) return;
  for (TaggedLine& line : lines) line.cells = cells_between_tabs(line.text);
  if (std::ranges::none_of(lines, is_odd)) return;
  refuse(
      "{}:{}: {} has another number of columns than {}. If a word holds a space, part the "
      "columns with tabs",
      name, odd->number, shown_line(odd->text), shown_line(lines[0].text));
}

// The first that does not only number the words or the sentences.
size_t word_column(const std::vector<TaggedLine>& lines) {
  size_t column = 0;
  const auto is_number = [&](const TaggedLine& line) {
    return line.cells[column].find_first_not_of("0123456789-") == std::string::npos;
  };
  while (column + 2 < lines[0].cells.size() && std::ranges::all_of(lines, is_number)) ++column;
  return column;
}

// CoNLL-2003 has a column of phrases, with types of its own. One with the last column's types is
// a second layer of entities.
void refuse_two_layers(const std::vector<TaggedLine>& lines, size_t words,
                       const std::string& name) {
  std::set<std::string> last;
  for (const TaggedLine& line : lines) last.insert(line.cells.back());
  const bool has_entities = last.size() > last.count("O");
  for (size_t column = words + 1; column + 1 < lines[0].cells.size(); ++column) {
    const auto is_tag = [&](const TaggedLine& line) { return is_entity_tag(line.cells[column]); };
    const auto rival = std::ranges::find_if(lines, [&](const TaggedLine& line) {
      return line.cells[column] != "O" && (!has_entities || last.contains(line.cells[column]));
    });
    if (rival == lines.end() || !std::ranges::all_of(lines, is_tag)) continue;
    refuse("{}:{}: the entities could be in column {} or in the last, as in {}. Keep one of them",
           name, rival->number, column + 1, shown_line(rival->text));
  }
}

}  // namespace

bool is_entity_tag(std::string_view tag) {
  return tag == "O" || (tag.size() > 2 && tag[1] == '-' &&
                        std::string_view("BIESLU").find(tag[0]) != std::string::npos);
}

bool looks_like_conll(std::string_view start) {
  int64_t tagged = 0, others = 0;
  for (const std::string& line : split_lines(start)) {
    const Names cells = cells_between_spaces(line);
    if (cells.empty() || line.starts_with('#')) continue;
    ++(cells.size() >= 2 && is_entity_tag(cells.back()) ? tagged : others);
  }
  return tagged > std::max<int64_t>(1, others);
}

std::vector<Row> parse_conll(std::string_view text, const std::string& name) {
  std::vector<TaggedLine> lines = tagged_lines(text, name);
  if (lines.empty()) return {};
  even_out(lines, name);
  const size_t words = word_column(lines);
  refuse_two_layers(lines, words, name);
  std::vector<Row> sentences;
  for (const TaggedLine& line : lines) {
    if (line.starts_sentence)
      sentences.emplace_back().place = fmt::format("{}:{}", name, line.number);
    sentences.back().values["words"].push_back(line.cells[words]);
    sentences.back().values["tags"].push_back(line.cells.back());
  }
  return sentences;
}

}  // namespace tapeformer
