#include "train/tokenizers/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>

#include "core/check.h"
#include "train/io/text.h"
#include "train/tokenizers/unicode.h"
#include "train/tokenizers/unicode_tables.h"

namespace tapeformer {
namespace {

// Matches the whole of a portable pattern.
constexpr std::string_view kPortableSyntax = R"((?x) \A (?:
    (?<escape> \\ (?: [sSdDrntf] | [^[:alnum:]] | [pP] \{ (?: L[ultmo]? | M[nce]? | N[dlo]? |
                                            P[cdseifo]? | S[mcko]? | Z[slp]? | C[cfon]? ) \} ) )
  | \[ \^?+ (?!:) (?: (?&escape) | [^][\\&] | &(?!&) )++ \]
  # Only ASCII may ignore case, and no pair of letters that is also one character, as ss is ß.
  | \(\?i: (?: (?! (?i) s[st] | f[fil] ) [a-zA-Z'|] | \[ [a-zA-Z]+ \] )*+ \)
  | \( (?: \? (?: [:>] | <?[=!] ) | (?![?*]) )
  | \{ [0-9]+ ,? [0-9]* \} (?![+?])
  | [^[\\({^$]
)*+ \z)";

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// PCRE2's \s also takes U+180E, which Hugging Face's does not.
std::string with_unicode_spaces(std::string_view pattern) {
  std::string result;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view token = pattern.substr(i, pattern[i] == '\\' ? 2 : 1);
    i += token.size() - 1;
    if (token == "\\s" || token == "\\S") {
      result += token == "\\s" ? "\\p{White_Space}" : "\\P{White_Space}";
    } else {
      result += token;
    }
  }
  return result;
}

bool uses_categories(std::string_view pattern) {
  return std::ranges::any_of(std::array{"\\p", "\\P", "\\d", "\\D"}, [&](const char* escape) {
    return pattern.find(escape) != std::string_view::npos;
  });
}

// PCRE2 may know only Unicode 14. This is the text with each newer character replaced by an old one
// of the same category and length in bytes, or else empty if it has none.
std::string with_stand_ins(std::string_view text) {
  const auto is_long = [](char byte) { return static_cast<uint8_t>(byte) >= 0xE0; };
  std::string result;
  for (std::string_view rest = text;;) {
    rest.remove_prefix(std::ranges::find_if(rest, is_long) - rest.begin());
    if (rest.empty()) return result;
    const size_t place = text.size() - rest.size();
    const auto* change = find_run(unicode_tables::kChanges, take_character(rest));
    if (change == nullptr) continue;
    if (result.empty()) result = text;
    std::ranges::copy(to_utf8(change->stand_in), result.data() + place);
  }
}

// Whether a character or range that the pattern spells out could tell a stand-in from its original.
bool notices_stand_ins(std::string_view pattern) {
  for (char32_t before = 0, first = 0; !pattern.empty();) {
    const char32_t last = take_character(pattern);
    if (before != '-') first = last == '-' ? before : last;
    before = last;
    const auto is_within = [&](const unicode_tables::Change& change) {
      return (first <= change.last && last >= change.first) ||
             (first <= change.stand_in && last >= change.stand_in);
    };
    if (last > 0x7F && std::ranges::any_of(unicode_tables::kChanges, is_within)) return true;
  }
  return false;
}

}  // namespace

Splitter::Splitter(std::string_view pattern, Gaps gaps)
    : gaps_(gaps), uses_categories_(uses_categories(pattern)) {
  const std::string source = with_unicode_spaces(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                   PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr);
  if (code == nullptr) refuse("the pattern '{}' is not valid: {}", pattern, message_of(error));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
}

bool Splitter::is_portable(std::string_view pattern) {
  static const Splitter syntax(kPortableSyntax, kDropGaps);
  bool matches = false;
  syntax.split(pattern, [&](std::string_view /*whole*/) { matches = true; });
  return matches && !(uses_categories(pattern) && notices_stand_ins(pattern));
}

void Splitter::split(std::string_view text,
                     const std::function<void(std::string_view)>& piece) const {
  const auto* code = static_cast<const pcre2_code*>(code_.get());
  const std::string changed = uses_categories_ ? with_stand_ins(text) : "";
  const char* subject = changed.empty() ? text.data() : changed.data();
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  const auto search = [&](size_t from, uint32_t options) {
    // The first search checks all the text's UTF-8, so the others need not.
    return pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(subject), text.size(), from,
                       options | (from > 0 ? PCRE2_NO_UTF_CHECK : 0U), match.get(), nullptr);
  };
  size_t done = 0;
  for (size_t from = 0; from < text.size();) {
    int result = search(from, 0);
    // The compiled code has a small stack. The interpreter uses the heap.
    if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = search(from, PCRE2_NO_JIT);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) refuse("the tokenizer cannot split this text: {}", message_of(result));
    if (bounds[0] > done && gaps_ == kKeepGaps) piece(text.substr(done, bounds[0] - done));
    from = done = bounds[1];
    if (bounds[1] > bounds[0]) {
      piece(text.substr(bounds[0], bounds[1] - bounds[0]));
    } else {  // An empty match cuts the text too. The search goes on from the next character.
      for (++from; from < text.size() && !starts_character(text[from]);) ++from;
    }
  }
  if (done < text.size() && gaps_ == kKeepGaps) piece(text.substr(done));
}

}  // namespace tapeformer
