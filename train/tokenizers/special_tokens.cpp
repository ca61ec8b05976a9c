#include "train/tokenizers/special_tokens.h"

#include <fmt/format.h>

namespace tapeformer {
namespace {

int32_t first_of(const Tokenizer& tokenizer, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const std::optional<int32_t> id = tokenizer.find_added(name)) return *id;
  }
  return SpecialTokens::kAbsent;
}

}  // namespace

std::string SpecialTokens::sentinel_name(size_t index) {
  return fmt::format("<extra_id_{}>", index);
}

SpecialTokens::SpecialTokens(const Tokenizer& tokenizer)
    : end(first_of(tokenizer, {kEnd, "</s>", "<|end_of_text|>", "<eos>"})),
      start(first_of(tokenizer, {kStart})),
      separator(first_of(tokenizer, {kSeparator})),
      mask(first_of(tokenizer, {kMask, "<mask>"})),
      span_start(first_of(tokenizer, {kSpanStart})),
      span_end(first_of(tokenizer, {kSpanEnd})) {
  while (const auto id = tokenizer.find_added(sentinel_name(sentinels.size()))) {
    sentinels.push_back(*id);
  }
}

Tokenizer with_tokens(const Tokenizer& tokenizer, std::vector<std::string> names) {
  const SpecialTokens present(tokenizer);
  if (present.end != SpecialTokens::kAbsent) std::erase(names, SpecialTokens::kEnd);
  if (present.mask != SpecialTokens::kAbsent) std::erase(names, SpecialTokens::kMask);
  return tokenizer.with_special_tokens(names);
}

}  // namespace tapeformer
