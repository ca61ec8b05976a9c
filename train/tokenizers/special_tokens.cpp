#include "train/tokenizers/special_tokens.h"

#include <fmt/format.h>

#include <algorithm>

namespace tapeformer {
namespace {

Ids declared(const Tokenizer& tokenizer, const char* role) {
  const auto found = tokenizer.roles().find(role);
  return found != tokenizer.roles().end() ? found->second : Ids();
}

// A config.json that kept transformers' default ids may give a role to a token of ordinary text.
int32_t first_of(const Tokenizer& tokenizer, const Ids& declared,
                 std::initializer_list<const char*> names) {
  for (const int32_t id : declared) {
    if (std::ranges::count(tokenizer.tables().added, id) > 0) return id;
  }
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
    : end(first_of(tokenizer, declared(tokenizer, "eos"),
                   {kEnd, "</s>", "<|end_of_text|>", "<eos>"})),
      ends(declared(tokenizer, "eos")),
      start(first_of(tokenizer, declared(tokenizer, "decoder_start"), {kStart})),
      separator(first_of(tokenizer, {}, {kSeparator})),
      mask(first_of(tokenizer, declared(tokenizer, "mask"), {kMask, "<mask>"})),
      pad(first_of(tokenizer, declared(tokenizer, "pad"), {kStart, "[PAD]"})),
      span_start(first_of(tokenizer, {}, {kSpanStart})),
      span_end(first_of(tokenizer, {}, {kSpanEnd})),
      opening(declared(tokenizer, "opening")) {
  std::erase(ends, end);
  if (end != kAbsent) ends.insert(ends.begin(), end);
  while (const auto id = tokenizer.find_added(sentinel_name(sentinels.size()))) {
    sentinels.push_back(*id);
  }
}

Tokenizer with_tokens(const Tokenizer& tokenizer, std::vector<std::string> names) {
  const SpecialTokens present(tokenizer);
  if (present.end != SpecialTokens::kAbsent) std::erase(names, SpecialTokens::kEnd);
  if (present.start != SpecialTokens::kAbsent) std::erase(names, SpecialTokens::kStart);
  if (present.mask != SpecialTokens::kAbsent) std::erase(names, SpecialTokens::kMask);
  return tokenizer.with_special_tokens(names);
}

}  // namespace tapeformer
