#include "train/io/json.h"

#include "train/io/progress.h"

namespace tapeformer {
namespace {

std::string plain(const OrderedJson& value) {
  if (value.is_number_integer()) return with_commas(value);
  if (value.is_number()) return fmt::format("{:.6g}", value.get<double>());
  if (!value.is_array()) return value.is_string() ? value.get<std::string>() : value.dump();
  std::string list;
  for (const OrderedJson& item : value) list += (list.empty() ? "" : ", ") + plain(item);
  return list;
}

void flatten(const std::string& prefix, const OrderedJson& object,
             std::vector<std::pair<std::string, std::string>>& lines) {
  for (const auto& entry : object.items()) {
    if (entry.value().is_object()) {
      flatten(prefix + entry.key() + ".", entry.value(), lines);
    } else {
      lines.emplace_back(prefix + entry.key(), plain(entry.value()));
    }
  }
}

}  // namespace

Json parse_json(std::string_view text, const std::string& name) {
  // Copying or printing a document recurses, so its depth is checked first.
  constexpr int kDeepestNesting = 64;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '\\') ++i;
    if (letter == '"') in_string = !in_string;
    if (!in_string && (letter == '[' || letter == '{')) ++depth;
    if (!in_string && (letter == ']' || letter == '}')) --depth;
    if (depth > kDeepestNesting) refuse("{}: JSON may nest {} levels deep", name, kDeepestNesting);
  }
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    refuse("{}: this is not valid JSON:{}", name, message.substr(message.find(']') + 1, 200));
  }
}

const Json& member(const Json& object, std::string_view key) {
  static const Json absent;
  const auto found = object.find(key);
  return found != object.end() ? *found : absent;
}

std::string format_result(const OrderedJson& result, bool as_json) {
  if (as_json) return result.dump() + "\n";
  std::vector<std::pair<std::string, std::string>> lines;
  flatten("", result, lines);
  size_t width = 0;
  for (const auto& [name, value] : lines) width = std::max(width, name.size());
  std::string text;
  for (const auto& [name, value] : lines) text += fmt::format("{:<{}}  {}\n", name, width, value);
  return text;
}

}  // namespace tapeformer
