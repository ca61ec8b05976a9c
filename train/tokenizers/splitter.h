#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace tapeformer {

// GPT-2's rule: a word, a number or a run of symbols, each with at most one space before it.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Qwen's. Line ends go with the punctuation before them, and each digit stands alone.
constexpr std::string_view kQwen2Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view kWordPattern = R"(\S+)";

// Cuts text into the pieces that a BPE never merges across.
class Splitter {
 public:
  enum Gaps { kKeepGaps, kDropGaps };

  // Throws an InputError if the pattern is not valid.
  explicit Splitter(std::string_view pattern, Gaps gaps = kKeepGaps);

  // Hugging Face runs patterns on Oniguruma, and we run them on PCRE2. The two read some syntax
  // differently, such as `$`, `[a&&b]` and `{1,3}+`. This is whether a pattern keeps to what they
  // are known to share.
  static bool is_portable(std::string_view pattern);

  // Calls `piece` for each match and for each kept gap between matches, in order.
  void split(std::string_view text, const std::function<void(std::string_view)>& piece) const;

 private:
  std::shared_ptr<void> code_;
  Gaps gaps_;
  bool uses_categories_;
};

}  // namespace tapeformer
