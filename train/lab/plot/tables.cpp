#include "train/lab/plot/tables.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "train/io/text.h"

namespace tapeformer {
namespace {

std::string csv_cell(const std::string& cell) {
  const bool is_number =
      cell.size() < 2 || ((std::isdigit(static_cast<uint8_t>(cell[1])) != 0 || cell[1] == '.') &&
                          number_in_text(cell.substr(1)));
  const size_t start = std::min(cell.size(), cell.find_first_not_of(" \n"));  // which some trim
  const bool is_formula =
      cell.find_first_of("=@\t\r") == start || (cell.find_first_of("+-") == start && !is_number);
  if (!is_formula && cell.find_first_of(",;\t\"\n\r") == std::string::npos) return cell;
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

// The Greek letters and the signs that pdflatex knows only as mathematics. Empty for any other.
std::string_view latex_symbol(char32_t letter) {
  static const std::map<char32_t, std::string_view> kSymbols = {{U'α', R"($\alpha$)"},
                                                                {U'β', R"($\beta$)"},
                                                                {U'γ', R"($\gamma$)"},
                                                                {U'δ', R"($\delta$)"},
                                                                {U'ε', R"($\varepsilon$)"},
                                                                {U'ζ', R"($\zeta$)"},
                                                                {U'η', R"($\eta$)"},
                                                                {U'θ', R"($\theta$)"},
                                                                {U'ι', R"($\iota$)"},
                                                                {U'κ', R"($\kappa$)"},
                                                                {U'λ', R"($\lambda$)"},
                                                                {U'μ', R"($\mu$)"},
                                                                {U'ν', R"($\nu$)"},
                                                                {U'ξ', R"($\xi$)"},
                                                                {U'ο', R"(o)"},
                                                                {U'π', R"($\pi$)"},
                                                                {U'ρ', R"($\rho$)"},
                                                                {U'ς', R"($\varsigma$)"},
                                                                {U'σ', R"($\sigma$)"},
                                                                {U'τ', R"($\tau$)"},
                                                                {U'υ', R"($\upsilon$)"},
                                                                {U'φ', R"($\varphi$)"},
                                                                {U'χ', R"($\chi$)"},
                                                                {U'ψ', R"($\psi$)"},
                                                                {U'ω', R"($\omega$)"},
                                                                {U'ϵ', R"($\epsilon$)"},
                                                                {U'ϑ', R"($\vartheta$)"},
                                                                {U'ϕ', R"($\phi$)"},
                                                                {U'Α', R"(A)"},
                                                                {U'Β', R"(B)"},
                                                                {U'Γ', R"($\Gamma$)"},
                                                                {U'Δ', R"($\Delta$)"},
                                                                {U'Ε', R"(E)"},
                                                                {U'Ζ', R"(Z)"},
                                                                {U'Η', R"(H)"},
                                                                {U'Θ', R"($\Theta$)"},
                                                                {U'Ι', R"(I)"},
                                                                {U'Κ', R"(K)"},
                                                                {U'Λ', R"($\Lambda$)"},
                                                                {U'Μ', R"(M)"},
                                                                {U'Ν', R"(N)"},
                                                                {U'Ξ', R"($\Xi$)"},
                                                                {U'Ο', R"(O)"},
                                                                {U'Π', R"($\Pi$)"},
                                                                {U'Ρ', R"(P)"},
                                                                {U'Σ', R"($\Sigma$)"},
                                                                {U'Τ', R"(T)"},
                                                                {U'Υ', R"($\Upsilon$)"},
                                                                {U'Φ', R"($\Phi$)"},
                                                                {U'Χ', R"(X)"},
                                                                {U'Ψ', R"($\Psi$)"},
                                                                {U'Ω', R"($\Omega$)"},
                                                                {U'±', R"($\pm$)"},
                                                                {U'≥', R"($\geq$)"},
                                                                {U'≤', R"($\leq$)"},
                                                                {U'≈', R"($\approx$)"},
                                                                {U'≠', R"($\neq$)"},
                                                                {U'∞', R"($\infty$)"},
                                                                {U'√', R"($\surd$)"},
                                                                {U'∝', R"($\propto$)"},
                                                                {U'∇', R"($\nabla$)"},
                                                                {U'∂', R"($\partial$)"},
                                                                {U'ℓ', R"($\ell$)"},
                                                                {U'−', "$-$"}};
  return kSymbols.contains(letter) ? kSymbols.at(letter) : "";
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
                                                                 {'*', "{*}"}};
  const std::string text = printable(cell);
  std::string result;
  for (std::string_view rest = text; !rest.empty();) {
    const char32_t letter = take_character(rest);
    if (std::u32string_view(U"#$%&_{}").find(letter) != std::u32string_view::npos) result += '\\';
    const bool would_join = (letter == '-' || letter == '\'') && result.ends_with(to_utf8(letter));
    if (would_join) result += "{}";
    const std::string_view command =
        kCommands.contains(letter) ? kCommands.at(letter) : latex_symbol(letter);
    result += command.empty() ? to_utf8(letter) : std::string(command);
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
