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

template <typename Document>
Document parse_within_limits(std::string_view text, const std::string& name, size_t most_fields) {
  // Copying or printing a document recurses, so its depth is checked first.
  constexpr size_t kDeepestNesting = 64;
  std::vector<size_t> fields = {0};  // so far, at each level that is open
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '\\') ++i;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    if (letter == '[' || letter == '{') fields.push_back(0);
    if ((letter == ']' || letter == '}') && fields.size() > 1) fields.pop_back();
    if (fields.size() > kDeepestNesting + 1)
      refuse("{}: JSON may nest {} levels deep", name, kDeepestNesting);
    if (letter == ':' && ++fields.back() > most_fields)
      refuse("{}: an object may have {} fields", name, most_fields);
  }
  try {
    return Document::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    refuse("{}: this is not valid JSON:{}", name, message.substr(message.find(']') + 1, 200));
  }
}

template <typename Document>
const Document& member_of(const Document& object, std::string_view key) {
  static const Document absent;
  const auto found = object.find(key);
  return found != object.end() ? *found : absent;
}

}  // namespace

Json parse_json(std::string_view text, const std::string& name) {
  return parse_within_limits<Json>(text, name, SIZE_MAX);
}

OrderedJson parse_ordered_json(std::string_view text, const std::string& name) {
  return parse_within_limits<OrderedJson>(text, name, kMostFields);
}

const Json& member(const Json& object, std::string_view key) { return member_of(object, key); }

const OrderedJson& member(const OrderedJson& object, std::string_view key) {
  return member_of(object, key);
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
