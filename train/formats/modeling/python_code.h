#pragma once

// Python's source text: names, numbers, loops and long lines.

#include <functional>
#include <set>
#include <string>
#include <vector>

namespace tapeformer {

using CodeLines = std::vector<std::string>;

// One part of a parameter's name, as an attribute of a PyTorch module: digits, or an identifier
// that means nothing else there. Users choose those names, so every one goes through here.
// Different parts give different results.
std::string attribute_name(const std::string& part);
// A whole name, such as "decoder.blocks.0.ffn.up.weight", with that done to each part.
std::string attribute_path(const std::string& name);
bool is_index(const std::string& part);
bool is_python_keyword(const std::string& name);
std::set<std::string> identifiers_in(const std::string& code);

// `wanted`, or else `wanted`_2 and so on.
std::string unused_name(const std::string& wanted,
                        const std::function<bool(const std::string&)>& is_taken,
                        const char* separator = "_");

std::string python_float(double value);

// A number that may differ between layers which are otherwise alike, such as a window. It becomes
// an argument of their class if it does, and otherwise stays as it is.
struct CodeSetting {
  std::string name, literal;
};
std::string marked_setting(const CodeSetting& setting);
// The code, with each such number replaced.
std::string with_settings(const std::string& code,
                          const std::function<std::string(const CodeSetting&)>& replace);

// A list of these items, or a comprehension if at least `fewest` differ only in numbers that count.
std::string python_list(const CodeLines& items, size_t fewest);
// These statements, with a loop for each run of such ones.
CodeLines with_loops(const CodeLines& statements);

// One statement, broken inside its brackets if it is too long.
std::string wrapped_line(const std::string& line);

}  // namespace tapeformer
