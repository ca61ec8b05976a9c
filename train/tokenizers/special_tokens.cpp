#include "train/tokenizers/special_tokens.h"

#include <fmt/format.h>

namespace tapeformer {
namespace {

constexpr int kSentinels = 100;

std::string sentinel_name(size_t index) { return fmt::format("<extra_id_{}>", index); }

int32_t first_of(const Tokenizer& tokenizer, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const std::optional<int32_t> id = tokenizer.find_added(name)) return *id;
  }
  return SpecialTokens::kAbsent;
}

}  // namespace

SpecialTokens::SpecialTokens(const Tokenizer& tokenizer)
    : end(first_of(tokenizer, {"<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>"})),
      start(first_of(tokenizer, {"<pad>"})),
      separator(first_of(tokenizer, {"<sep>"})),
      mask(first_of(tokenizer, {"[MASK]", "<mask>"})),
      span_start(first_of(tokenizer, {"<sop>"})),
      span_end(first_of(tokenizer, {"<eop>"})) {
  while (const auto id = tokenizer.find_added(sentinel_name(sentinels.size()))) {
    sentinels.push_back(*id);
  }
}

Tokenizer with_tokens_for(const Config& config, const Tokenizer& tokenizer) {
  using enum ObjectiveKind;
  const SpecialTokens present(tokenizer);
  const ObjectiveKind kind = config.objective_kind();
  const bool two_stacks = config.model.family == Family::kEncoderDecoder;
  std::vector<std::string> names;
  const auto need = [&](bool needed, int32_t id, const char* name) {
    if (needed && id == SpecialTokens::kAbsent) names.emplace_back(name);
  };
  const bool trained_here = config.data.tokenizer == "bpe" && config.init_from.empty();
  need(two_stacks || kind == kPairs || trained_here, present.end, "<|endoftext|>");
  need(two_stacks, present.start, "<pad>");
  need(!two_stacks && kind == kPairs, present.separator, "<sep>");
  need(kind == kMasked || kind == kBlankInfilling, present.mask, "[MASK]");
  need(kind == kBlankInfilling, present.span_start, "<sop>");
  need(kind == kBlankInfilling, present.span_end, "<eop>");
  // As in T5, the first sentinel has the last id.
  for (int i = kSentinels - 1; i >= 0 && kind == kSpanCorruption; --i) {
    names.push_back(sentinel_name(i));
  }
  const Tokenizer extended = tokenizer.with_special_tokens(names);
  // An encoder's source ends in the end token, and outside tools learn that from the tokenizer.
  return two_stacks ? extended.closed_with(SpecialTokens(extended).end) : extended;
}

}  // namespace tapeformer
