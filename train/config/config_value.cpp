#include "train/config/config_value.h"

#include <fmt/ranges.h>
#include <yaml-cpp/binary.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <optional>

#include "core/check.h"
#include "train/io/text.h"

namespace tapeformer {
namespace {

[[noreturn]] void mismatch(const std::string& accepts, const std::string& found) {
  refuse("expected {}, but found '{}'", accepts, found);
}

std::string bare_number(std::string word) {
  std::erase(word, '_');  // 10_000
  if (word.starts_with('+')) word.erase(0, 1);
  return word;
}

std::optional<int64_t> parse_integer(const std::string& typed) {
  const std::string word = bare_number(typed);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc() || end != word.data() + word.size()) return std::nullopt;
  return value;
}

double parse_number(const std::string& word, const std::string& accepts) {
  if (const std::optional<double> value = number_in_text(bare_number(word))) return *value;
  if (word.find(',') != std::string::npos) {
    refuse("expected {}, but found '{}'. Write it without commas, and a fraction with a point",
           accepts, word);
  }
  mismatch(accepts, word);
}

std::string lower_case(std::string word) {
  for (char& letter : word) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return word;
}

std::string quoted(const std::string& word) {
  if (valid_utf8(word) != word) {  // a file's name may be any bytes, but YAML is Unicode
    return "!!binary " +
           YAML::EncodeBase64(reinterpret_cast<const uint8_t*>(word.data()), word.size());
  }
  std::string result = "\"";
  for (const char letter : word) {
    if (letter == '"' || letter == '\\') result += '\\';
    result += std::iscntrl(static_cast<uint8_t>(letter)) != 0
                  ? fmt::format("\\x{:02x}", static_cast<uint8_t>(letter))
                  : std::string(1, letter);
  }
  return result + '"';
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

const std::string& scalar_of(const RawValue& value, std::string_view accepts) {
  if (value.is_list || value.is_null()) {
    refuse("expected {}, but found {}", accepts, value.is_list ? "a list" : "no value");
  }
  return value.items.front();
}

Codec<int64_t> integer(int64_t least, int64_t most) {
  const std::string accepts = most == INT64_MAX
                                  ? fmt::format("a whole number, {} or more", least)
                                  : fmt::format("a whole number from {} to {}", least, most);
  return {accepts,
          [=](const RawValue& raw) {
            const std::string& word = scalar_of(raw, accepts);
            std::optional<int64_t> value = parse_integer(word);
            if (!value) {
              const double real = parse_number(word, accepts);  // 1e4
              if (real == std::floor(real) && std::abs(real) < 0x1p53) value = std::llround(real);
            }
            if (!value || *value < least || *value > most) mismatch(accepts, word);
            return *value;
          },
          [](const int64_t& value) { return std::to_string(value); }};
}

Codec<double> number(double least, double most, Ends ends) {
  std::string accepts =
      fmt::format("a number {} {:g}", ends == Ends::kOpenBelow ? "above" : "from", least);
  if (!std::isfinite(least)) accepts = "a number";
  if (std::isfinite(most)) {
    accepts += fmt::format(" {} {:g}", ends == Ends::kOpenAbove ? "to under" : "up to", most);
  }
  return {accepts,
          [=](const RawValue& raw) {
            const std::string& word = scalar_of(raw, accepts);
            const double value = parse_number(word, accepts);
            const bool inside = (ends == Ends::kOpenBelow ? value > least : value >= least) &&
                                (ends == Ends::kOpenAbove ? value < most : value <= most);
            if (!inside) mismatch(accepts, word);
            return value;
          },
          [](const double& value) { return yaml_number(value); }};
}

Codec<bool> boolean() {
  const std::string accepts = "true or false";
  return {accepts,
          [=](const RawValue& raw) {
            const std::string word = lower_case(scalar_of(raw, accepts));
            if (word == "true" || word == "yes" || word == "on") return true;
            if (word == "false" || word == "no" || word == "off") return false;
            mismatch(accepts, raw.items.front());
          },
          [](const bool& value) { return std::string(value ? "true" : "false"); }};
}

Codec<std::string> text() {
  return {"text", [](const RawValue& raw) { return scalar_of(raw, "text"); }, quoted, true};
}

Codec<std::string> keyword() {
  return {"a name",
          [](const RawValue& raw) {
            std::string word = lower_case(scalar_of(raw, "a name"));
            std::ranges::replace_if(
                word, [](uint8_t c) { return std::isalnum(c) == 0; }, '_');
            return word;
          },
          [](const std::string& word) { return word; }};
}

Codec<std::filesystem::path> path() {
  return {"a path",
          [](const RawValue& raw) {
            const std::string& word = scalar_of(raw, "a path");
            if (word.empty()) mismatch("a path", word);
            if (word.starts_with(kHubPrefix) || word.starts_with(kToyPrefix))
              return std::filesystem::path(word);
            const char* home = word.starts_with("~/") ? std::getenv("HOME")
                                                      : nullptr;  // a shell leaves it after "a.b="
            return std::filesystem::absolute(raw.folder /
                                             (home != nullptr ? home + word.substr(1) : word))
                .lexically_normal();
          },
          [](const std::filesystem::path& value) { return quoted(value.string()); }, true};
}

Codec<int> choice_index(const std::vector<std::string>& names) {
  const std::string accepts = fmt::format("one of {}", fmt::join(names, ", "));
  return {accepts,
          [=](const RawValue& raw) {
            const std::string& word = scalar_of(raw, accepts);
            const auto found = std::ranges::find(names, lower_case(word));
            if (found != names.end()) return static_cast<int>(found - names.begin());
            refuse("expected {}, but found '{}'.{}", accepts, word, suggestion(word, names));
          },
          [=](const int& index) { return names.at(index); }};
}

std::string yaml_number(double value) {
  const bool plain = value == 0 || (std::abs(value) >= 0.01 && std::abs(value) < 1e7);
  std::array<char, 32> buffer{};
  std::to_chars(buffer.data(), buffer.data() + buffer.size(), value,
                plain ? std::chars_format::fixed : std::chars_format::scientific);
  const std::string digits = buffer.data();
  const size_t exponent = digits.find('e');
  std::string result = digits.substr(0, exponent);
  if (result.find('.') == std::string::npos) result += ".0";
  return plain ? result : fmt::format("{}e{:+d}", result, std::stoi(digits.substr(exponent + 1)));
}

std::string suggestion(const std::string& word, const std::vector<std::string>& candidates) {
  const auto last_part = [](std::string_view key) { return key.substr(key.rfind('.') + 1); };
  const std::string typed = lower_case(word.substr(0, 100));
  std::string best;
  size_t nearest = 1 + std::min<size_t>(3, last_part(typed).size() / 3 + 1);
  for (const std::string& candidate : candidates) {
    // The right name in the wrong section counts as one slip.
    const size_t distance =
        last_part(candidate) == last_part(typed) ? 1 : edit_distance(typed, candidate);
    if (distance >= nearest) continue;
    nearest = distance;
    best = candidate;
  }
  return best.empty() ? "" : fmt::format(" Did you mean '{}'?", best);
}

}  // namespace tapeformer
