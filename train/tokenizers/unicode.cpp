#include "train/tokenizers/unicode.h"

#include <utf8proc.h>

#include <algorithm>

#include "core/check.h"
#include "train/io/text.h"
#include "train/tokenizers/unicode_tables.h"

namespace tapeformer {
namespace {

std::string by_utf8proc(std::string_view text, int form) {
  if (text.empty()) return "";
  uint8_t* result = nullptr;
  const auto length = utf8proc_map(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text),
                                   &result, static_cast<utf8proc_option_t>(UTF8PROC_STABLE | form));
  const std::unique_ptr<uint8_t, void (*)(void*)> owner(result, std::free);
  if (length < 0) refuse("the text is not valid UTF-8");
  return {result, result + length};
}

// NFC or NFD. A character that Hugging Face's tables lack stays as it is, and nothing combines
// with it or moves across it.
std::string in_form(std::string_view text, int form) {
  if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0x80; })) return std::string(text);
  std::string result;
  size_t done = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const size_t start = text.size() - rest.size();
    const char32_t character = take_character(rest);
    if (find_run(unicode_tables::kNeverNormalised, character) == nullptr &&
        find_run(unicode_tables::kChanges, character) == nullptr)
      continue;
    result += by_utf8proc(text.substr(done, start - done), form) + to_utf8(character);
    done = text.size() - rest.size();
  }
  return result + by_utf8proc(text.substr(done), form);
}

bool is_white_space(char32_t character) {
  if (character < 0xA0)
    return character == ' ' || (character >= '\t' && character <= '\r') || character == 0x85;
  return utf8proc_category_string(static_cast<int32_t>(character))[0] == 'Z';
}

std::string in_lower_case(char32_t character) {
  if (character == 0x130) return "i\u0307";  // İ, the one capital that becomes two characters
  const unicode_tables::Shift* shift = find_run(unicode_tables::kCapitals, character);
  const auto code = static_cast<int32_t>(character);
  return to_utf8(shift != nullptr ? code + shift->by : utf8proc_tolower(code));
}

bool is_ideograph(char32_t character) {
  constexpr std::array<std::pair<char32_t, char32_t>, 7> kRanges = {{{0x3400, 0x4DBF},
                                                                     {0x4E00, 0x9FFF},
                                                                     {0xF900, 0xFAFF},
                                                                     {0x20000, 0x2A6DF},
                                                                     {0x2A700, 0x2B81F},
                                                                     {0x2B920, 0x2CEAF},
                                                                     {0x2F800, 0x2FA1F}}};
  return std::ranges::any_of(
      kRanges, [&](auto range) { return character >= range.first && character <= range.second; });
}

}  // namespace

std::string_view without_leading_space(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && is_white_space(take_character(rest));)
    text = rest;
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  while (!text.empty()) {
    size_t start = text.size() - 1;
    while (start > 0 && !starts_character(text[start])) --start;
    if (!without_leading_space(text.substr(start)).empty()) break;
    text = text.substr(0, start);
  }
  return text;
}

std::string Normalizer::operator()(std::string_view text) const {
  const std::string composed = compose_first ? in_form(text, UTF8PROC_COMPOSE) : "";
  if (compose_first) text = composed;
  std::string result;
  if (!is_berts()) result = text;
  while (is_berts() && !text.empty()) {
    char32_t character = take_character(text);
    if (clean && (character < ' ' || character > '~')) {
      if (find_run(unicode_tables::kControls, character) != nullptr) continue;
      if (is_white_space(character)) character = ' ';
    }
    result += space_ideographs && is_ideograph(character) ? " " + to_utf8(character) + " "
                                                          : to_utf8(character);
  }
  if (strip_accents || lower_case) {
    const std::string source = strip_accents ? in_form(result, UTF8PROC_DECOMPOSE) : result;
    result.clear();
    for (std::string_view rest = source; !rest.empty();) {
      const char32_t character = take_character(rest);
      if (strip_accents && find_run(unicode_tables::kAccents, character) != nullptr) continue;
      result += lower_case ? in_lower_case(character) : to_utf8(character);
    }
  }
  return compose ? in_form(result, UTF8PROC_COMPOSE) : result;
}

}  // namespace tapeformer
