#pragma once

#include "train/config/config.h"
#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

// The ids that objectives give a meaning. One that the tokenizer lacks is kAbsent.
struct SpecialTokens {
  static constexpr int32_t kAbsent = -1;

  explicit SpecialTokens(const Tokenizer& tokenizer);

  int32_t end;        // closes a document, a source or an answer
  int32_t start;      // a decoder's first input: <pad>, as in T5 and Marian
  int32_t separator;  // between a prompt and its answer
  int32_t mask;
  int32_t span_start, span_end;  // around each of GLM's spans
  Ids sentinels;                 // T5's <extra_id_0>, <extra_id_1>, ...
};

// `tokenizer` with the special tokens that the objective needs and it lacks.
Tokenizer with_tokens_for(const Config& config, const Tokenizer& tokenizer);

}  // namespace tapeformer
