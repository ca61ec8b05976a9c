#include "train/lab/plot/tables.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "train/io/text.h"

namespace tapeformer {
namespace {

std::string csv_cell(const std::string& cell) {
  const bool is_number = cell.find_first_not_of("0123456789.e", 1) == std::string::npos;
  const bool is_formula =
      cell.find_first_of("=@\t\r") == 0 || (cell.find_first_of("+-") == 0 && !is_number);
  if (!is_formula && cell.find_first_of(",\"\n\r") == std::string::npos) return cell;
  std::string quoted = is_formula ? "\"'" : "\"";
  for (const char letter : cell) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

std::string markdown_cell(const std::string& cell) {
  const std::string text = printable(cell);
  const auto is_in_word = [&](size_t i) {
    return i < text.size() && std::isalnum(static_cast<uint8_t>(text[i])) != 0;
  };
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool is_markup =
        std::string_view(R"(\`*[]<>|&~$^@:#{})").find(text[i]) != std::string_view::npos ||
        (text[i] == '_' && !(is_in_word(i - 1) && is_in_word(i + 1))) ||
        (text[i] == '.' && result.ends_with("www"));  // which would become a link
    if (is_markup) result += '\\';
    result += text[i];
  }
  return result;
}

// After the \\ that ends a row, a bare [ or * would be read as its option.
std::string latex_cell(const std::string& cell) {
  static const std::map<char32_t, std::string_view> kCommands = {{'\\', R"(\textbackslash{})"},
                                                                 {'~', R"(\textasciitilde{})"},
                                                                 {'^', R"(\textasciicircum{})"},
                                                                 {'<', R"(\textless{})"},
                                                                 {'>', R"(\textgreater{})"},
                                                                 {'|', R"(\textbar{})"},
                                                                 {'`', R"(\textasciigrave{})"},
                                                                 {'"', R"(\texttt{"})"},
                                                                 {'[', "{[}"},
                                                                 {']', "{]}"},
                                                                 {'*', "{*}"},
                                                                 {U'±', R"($\pm$)"},
                                                                 {U'≥', R"($\geq$)"}};
  const std::string text = printable(cell);
  std::string result;
  for (std::string_view rest = text; !rest.empty();) {
    const char32_t letter = take_character(rest);
    if (std::u32string_view(U"#$%&_{}").find(letter) != std::u32string_view::npos) result += '\\';
    const bool would_join = (letter == '-' || letter == '\'') && result.ends_with(to_utf8(letter));
    if (would_join) result += "{}";
    result += kCommands.contains(letter) ? std::string(kCommands.at(letter)) : to_utf8(letter);
  }
  return result;
}

std::string joined_cells(std::vector<std::string> row, std::string (*escape)(const std::string&),
                         std::string_view separator) {
  for (std::string& cell : row) cell = escape(cell);
  return fmt::format("{}", fmt::join(row, separator));
}

}  // namespace

std::string format_text_table(const Table& table) {
  std::vector<size_t> widths(table.front().size());
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : table) {
    for (size_t i = 0; i + 1 < row.size(); ++i) text += fmt::format("{:<{}}  ", row[i], widths[i]);
    text += row.back() + "\n";
  }
  return text;
}

std::string format_csv(const Table& table) {
  std::string text;
  for (const auto& row : table) text += joined_cells(row, csv_cell, ",") + "\n";
  return text;
}

std::string format_markdown(const Table& table) {
  std::string text;
  for (const auto& row : table) {
    text += "| " + joined_cells(row, markdown_cell, " | ") + " |\n";
    if (&row != &table.front()) continue;
    for (size_t i = 0; i < row.size(); ++i) text += "|---";
    text += "|\n";
  }
  return text;
}

std::string format_latex(const Table& table) {
  std::string text = "\\begin{tabular}{" + std::string(table.front().size(), 'l') + "}\n\\hline\n";
  for (const auto& row : table) {
    text += joined_cells(row, latex_cell, " & ") + " \\\\\n";
    if (&row == &table.front()) text += "\\hline\n";
  }
  return text + "\\hline\n\\end{tabular}\n";
}

}  // namespace tapeformer
