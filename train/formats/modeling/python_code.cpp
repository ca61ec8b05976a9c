#include "train/formats/modeling/python_code.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "train/formats/known_keys.h"

namespace tapeformer {
namespace {

constexpr char kSettingStart = '\1', kSettingMiddle = '\2', kSettingEnd = '\3';

bool is_ascii_digit(char c) { return c >= '0' && c <= '9'; }
bool is_ascii_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }
bool is_word_character(char c) { return is_ascii_digit(c) || is_ascii_letter(c) || c == '_'; }

// The attributes that every PyTorch module has, and those that we give ours.
bool is_module_attribute(const std::string& name) {
  return matches_any({"T_destination",
                      "add_module",
                      "apply",
                      "bfloat16",
                      "buffers",
                      "call_super_init",
                      "children",
                      "compile",
                      "constant_*",
                      "cpu",
                      "cuda",
                      "double",
                      "dump_patches",
                      "eval",
                      "extra_repr",
                      "float",
                      "forward",
                      "get_*",
                      "half",
                      "ipu",
                      "load_state_*",
                      "modules",
                      "mtia",
                      "named_*",
                      "parameters",
                      "register_*",
                      "self",
                      "set_*",
                      "share_memory",
                      "state_dict",
                      "to",
                      "to_empty",
                      "train",
                      "training",
                      "type",
                      "xpu",
                      "zero_grad",
                      "config"},
                     name);
}

// Code, as the whole numbers in it and the text around them.
struct CountedCode {
  CodeLines text = {""};
  std::vector<int64_t> numbers;

  explicit CountedCode(const std::string& code) {
    for (size_t at = 0; at < code.size();) {
      size_t end = at + 1;
      if (code[at] == kSettingStart) end = code.find(kSettingEnd, at) + 1;
      // A whole name or number, such as x_2 or 1.5e-05.
      const auto goes_on = [&] {
        return is_word_character(code[end]) ||
               (is_ascii_digit(code[at]) &&
                (code[end] == '.' ||
                 (code[end - 1] == 'e' && (code[end] == '-' || code[end] == '+'))));
      };
      while (is_word_character(code[at]) && end < code.size() && goes_on()) ++end;
      const std::string token = code.substr(at, end - at);
      if (is_index(token) && token.size() < 10 && !text.back().ends_with('"')) {
        numbers.push_back(std::stoll(token));
        text.emplace_back();
      } else {
        text.back() += token;
      }
      at = end;
    }
  }
};

struct CodeLoop {
  size_t count;
  std::string body, header;
};

// The longest run of lines from `first` on that a loop can stand for.
CodeLoop loop_from(const CodeLines& lines, size_t first) {
  const CountedCode start(lines[first]);
  std::vector<int64_t> steps(start.numbers.size());
  int64_t count = 1;
  const bool has_loop = identifiers_in(lines[first]).contains("for");
  for (; !has_loop && first + count < lines.size(); ++count) {
    const CountedCode next(lines[first + count]);
    bool fits = next.text == start.text;
    for (size_t i = 0; fits && i < steps.size(); ++i) {
      if (count == 1) steps[i] = next.numbers[i] - start.numbers[i];
      fits = next.numbers[i] == start.numbers[i] + count * steps[i];
    }
    if (!fits) break;
  }
  const auto counter = std::ranges::find(steps, 1);
  const int64_t from = counter == steps.end() ? 0 : start.numbers[counter - steps.begin()];
  std::string body = start.text[0];
  for (size_t i = 0; i < steps.size(); ++i) {
    const int64_t offset = start.numbers[i] - steps[i] * from;
    std::string number = steps[i] == 1 ? "i" : fmt::format("{} * i", steps[i]);
    if (offset != 0) number += fmt::format(" {} {}", offset < 0 ? '-' : '+', std::abs(offset));
    const bool stands_alone =
        (body.ends_with('[') || body.ends_with(':') || body.ends_with(", ")) &&
        start.text[i + 1].find_first_of("]:,)") == 0;
    if (number != "i" && !stands_alone) number = fmt::format("({})", number);
    body += (steps[i] == 0 ? std::to_string(offset) : number) + start.text[i + 1];
  }
  const bool counts = std::ranges::count(steps, 0) < std::ssize(steps);
  return {static_cast<size_t>(count), body,
          fmt::format("for {} in range({}{})", counts ? "i" : "_",
                      from == 0 ? "" : fmt::format("{}, ", from), from + count)};
}

// Where the widest pair of outermost brackets opens and closes.
std::optional<std::pair<size_t, size_t>> widest_brackets(const std::string& line) {
  std::optional<std::pair<size_t, size_t>> widest;
  size_t opened = 0;
  for (size_t at = 0, depth = 0; at < line.size(); ++at) {
    if ((line[at] == '(' || line[at] == '[') && depth++ == 0) opened = at;
    if ((line[at] == ')' || line[at] == ']') && --depth == 0 &&
        at - opened > (widest ? widest->second - widest->first : 1))
      widest = {opened, at};
  }
  return widest;
}

// What the outermost commas part, each with its comma.
CodeLines parted_by_commas(const std::string& code) {
  CodeLines parts = {""};
  int depth = 0;
  for (const char c : code) {
    depth += (c == '(' || c == '[' ? 1 : 0) - (c == ')' || c == ']' ? 1 : 0);
    if (c != ' ' || !parts.back().empty()) parts.back() += c;
    if (c == ',' && depth == 0) parts.emplace_back();
  }
  if (parts.back().empty()) parts.pop_back();
  return parts;
}

}  // namespace

bool is_index(const std::string& part) {
  return !part.empty() && std::ranges::all_of(part, is_ascii_digit);
}

bool is_python_keyword(const std::string& name) {
  static const std::set<std::string> keywords = identifiers_in(
      "False None True and as assert async await break class continue def del elif else except "
      "finally for from global if import in is lambda nonlocal not or pass raise return try while "
      "with yield");
  return keywords.contains(name);
}

std::set<std::string> identifiers_in(const std::string& code) {
  std::set<std::string> words;
  for (auto at = code.begin(); at != code.end();) {
    const auto end = std::find_if_not(at, code.end(), is_word_character);
    if (end != at && (at == code.begin() || at[-1] != '.')) words.emplace(at, end);
    at = std::find_if(end, code.end(), is_word_character);
  }
  return words;
}

std::string attribute_name(const std::string& part) {
  if (is_index(part)) return part;
  if (!part.empty() && is_ascii_letter(part[0]) && !part.ends_with('_') &&
      std::ranges::all_of(part, is_word_character))
    return is_python_keyword(part) || is_module_attribute(part) ? part + "_" : part;
  std::string escaped = "m_";
  for (const char c : part) {
    escaped += is_ascii_letter(c) || is_ascii_digit(c)
                   ? std::string(1, c)
                   : fmt::format("_{:02x}", static_cast<unsigned char>(c));
  }
  return escaped + "_";
}

std::string attribute_path(const std::string& name) {
  const size_t dot = name.find('.');
  return attribute_name(name.substr(0, dot)) +
         (dot == std::string::npos ? "" : "." + attribute_path(name.substr(dot + 1)));
}

std::string unused_name(const std::string& wanted,
                        const std::function<bool(const std::string&)>& is_taken,
                        const char* separator) {
  std::string name = wanted;
  for (int count = 2; is_taken(name); ++count)
    name = fmt::format("{}{}{}", wanted, separator, count);
  return name;
}

std::string python_float(double value) {
  if (std::isnan(value)) return "torch.nan";
  if (std::isinf(value)) return value < 0 ? "-torch.inf" : "torch.inf";
  const auto single = static_cast<float>(value);
  const std::string text = single == value ? fmt::format("{}", single) : fmt::format("{}", value);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string marked_setting(const CodeSetting& setting) {
  return kSettingStart + setting.name + kSettingMiddle + setting.literal + kSettingEnd;
}

std::string with_settings(const std::string& code,
                          const std::function<std::string(const CodeSetting&)>& replace) {
  std::string result;
  size_t done = 0;
  for (size_t start = code.find(kSettingStart); start != std::string::npos;
       start = code.find(kSettingStart, done)) {
    const size_t middle = code.find(kSettingMiddle, start), end = code.find(kSettingEnd, middle);
    result += code.substr(done, start - done);
    result += replace(
        {code.substr(start + 1, middle - start - 1), code.substr(middle + 1, end - middle - 1)});
    done = end + 1;
  }
  return result + code.substr(done);
}

std::string python_list(const CodeLines& items, size_t fewest) {
  CodeLines parts;
  for (size_t first = 0; first < items.size();) {
    const CodeLoop loop = loop_from(items, first);
    const bool folds = loop.count >= fewest;
    if (folds && loop.count == items.size()) return fmt::format("[{} {}]", loop.body, loop.header);
    parts.push_back(folds ? fmt::format("*({} {})", loop.body, loop.header) : items[first]);
    first += folds ? loop.count : 1;
  }
  return fmt::format("[{}]", fmt::join(parts, ", "));
}

CodeLines with_loops(const CodeLines& statements) {
  CodeLines lines;
  for (size_t first = 0; first < statements.size();) {
    const CodeLoop loop = loop_from(statements, first);
    if (loop.count == 1) lines.push_back(statements[first]);
    if (loop.count > 1) lines.insert(lines.end(), {loop.header + ":", "    " + loop.body});
    first += loop.count;
  }
  return lines;
}

std::string wrapped_line(const std::string& line) {
  constexpr size_t kWidth = 120;
  const auto brackets = widest_brackets(line);
  if (line.size() <= kWidth || !brackets) return line + "\n";
  const auto [open, close] = *brackets;
  const std::string indent(line.find_first_not_of(' '), ' '), deeper = indent + "    ";
  const std::string inside = line.substr(open + 1, close - open - 1);
  std::string text = line.substr(0, open + 1) + "\n";
  const bool fits = deeper.size() + inside.size() <= kWidth;
  for (const std::string& part : fits ? CodeLines{inside} : parted_by_commas(inside))
    text += wrapped_line(deeper + part);
  return text + indent + line.substr(close) + "\n";
}

}  // namespace tapeformer
