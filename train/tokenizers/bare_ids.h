#pragma once

#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

// Whether it comes from Tokenizer::numbers, so that its tokens stand for no known text.
inline bool has_bare_ids(const Tokenizer& tokenizer) {
  const TokenizerTables& tables = tokenizer.tables();
  const size_t numbers = tables.tokens.size() - tables.added.size();
  return tables.kind == TokenizerTables::kWordPiece && numbers > 0 && tables.tokens[0] == " 0" &&
         tables.tokens[numbers - 1] == " " + std::to_string(numbers - 1);
}

}  // namespace tapeformer
