// A table as text. In each format a cell stays text, and never becomes markup or a formula.
#pragma once

#include <string>
#include <vector>

namespace tapeformer {

using Table = std::vector<std::vector<std::string>>;  // the first row is the header

std::string format_text_table(const Table& table);
// A cell that a spreadsheet would run as a formula gets an apostrophe before it.
std::string format_csv(const Table& table);
std::string format_markdown(const Table& table);
// A tabular environment that needs no package.
std::string format_latex(const Table& table);

}  // namespace tapeformer
