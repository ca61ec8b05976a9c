#include "train/tokenizers/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "core/check.h"

namespace tapeformer {
namespace {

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

}  // namespace

Splitter::Splitter(std::string_view pattern) {
  const std::string source = with_unicode_spaces(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                   PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr);
  if (code == nullptr) refuse("the pattern '{}' is not valid: {}", pattern, message_of(error));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
}

void Splitter::split(std::string_view text,
                     const std::function<void(std::string_view)>& piece) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  for (size_t done = 0; done < text.size(); done = bounds[1]) {
    // The first match checks all the text's UTF-8, so the others need not.
    const int result =
        pcre2_match(static_cast<const pcre2_code*>(code_.get()),
                    reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), done,
                    PCRE2_NOTEMPTY | (done > 0 ? PCRE2_NO_UTF_CHECK : 0U), match.get(), nullptr);
    if (result == PCRE2_ERROR_NOMATCH) return piece(text.substr(done));
    if (result < 0) refuse("the tokenizer cannot split this text: {}", message_of(result));
    if (bounds[0] > done) piece(text.substr(done, bounds[0] - done));
    piece(text.substr(bounds[0], bounds[1] - bounds[0]));
  }
}

}  // namespace tapeformer
