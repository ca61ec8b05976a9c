#pragma once

#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

// The ids that objectives give a meaning. They are those that the model's files declare or, for a
// role that no file speaks of, those with the usual names. One that the tokenizer lacks is kAbsent.
struct SpecialTokens {
  static constexpr int32_t kAbsent = -1;

  // What each is called where it has to be added.
  static constexpr const char* kEnd = "<|endoftext|>";
  static constexpr const char* kStart = "<pad>";
  static constexpr const char* kSeparator = "<sep>";
  static constexpr const char* kMask = "[MASK]";
  static constexpr const char* kSpanStart = "<sop>";
  static constexpr const char* kSpanEnd = "<eop>";
  static std::string sentinel_name(size_t index);

  explicit SpecialTokens(const Tokenizer& tokenizer);

  int32_t end;        // closes a document, a source or an answer
  Ids ends;           // every token that ends generation
  int32_t start;      // a decoder's first input: <pad>, as in T5 and Marian
  int32_t separator;  // between a prompt and its answer
  int32_t mask;
  int32_t pad;
  int32_t span_start, span_end;  // around each of GLM's spans
  Ids opening;    // before an encoder-decoder's source and its answer, as BART's <s> is
  Ids sentinels;  // T5's <extra_id_0>, <extra_id_1>, ...
};

// `tokenizer` with those of these special tokens that it lacks. One that has an end, start or mask
// token under another name keeps that.
Tokenizer with_tokens(const Tokenizer& tokenizer, std::vector<std::string> names);

}  // namespace tapeformer
