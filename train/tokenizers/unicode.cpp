#include "train/tokenizers/unicode.h"

#include <utf8proc.h>

#include <algorithm>

#include "core/check.h"
#include "train/io/text.h"

namespace tapeformer {
namespace {

std::string in_form(std::string_view text, int form) {
  if (text.empty()) return "";
  uint8_t* result = nullptr;
  const auto length = utf8proc_map(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text),
                                   &result, static_cast<utf8proc_option_t>(UTF8PROC_STABLE | form));
  const std::unique_ptr<uint8_t, void (*)(void*)> owner(result, std::free);
  if (length < 0) refuse("the text is not valid UTF-8");
  return {result, result + length};
}

// The first letter of the Unicode category: C for controls, Z for spaces.
char category_of(char32_t character) {
  return utf8proc_category_string(static_cast<int32_t>(character))[0];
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

std::string Normalizer::operator()(std::string_view text) const {
  std::string result;
  if (!is_berts()) result = text;
  while (is_berts() && !text.empty()) {
    char32_t character = take_character(text);
    if (clean && (character == '\t' || character == '\n' || character == '\r' ||
                  category_of(character) == 'Z'))
      character = ' ';
    const bool unassigned =
        utf8proc_category(static_cast<int32_t>(character)) == UTF8PROC_CATEGORY_CN;
    if (clean && (character == 0xFFFD || (category_of(character) == 'C' && !unassigned))) continue;
    result += space_ideographs && is_ideograph(character) ? " " + to_utf8(character) + " "
                                                          : to_utf8(character);
  }
  if (strip_accents || lower_case) {
    const std::string source = strip_accents ? in_form(result, UTF8PROC_DECOMPOSE) : result;
    result.clear();
    for (std::string_view rest = source; !rest.empty();) {
      const auto character = static_cast<int32_t>(take_character(rest));
      if (strip_accents && utf8proc_category(character) == UTF8PROC_CATEGORY_MN) continue;
      result += to_utf8(lower_case ? utf8proc_tolower(character) : character);
    }
  }
  return compose ? in_form(result, UTF8PROC_COMPOSE) : result;
}

}  // namespace tapeformer
