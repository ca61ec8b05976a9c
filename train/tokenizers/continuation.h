#pragma once

#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

// The ids of a text that goes on from another, by one of the tokenizer's encoders. Some tokenizers
// put a space before each text, as Llama 2's does, and here they do not.
Ids encode_continuation(const std::string& text, const Tokenizer& tokenizer,
                        const Tokenizer::Encode& encode);

}  // namespace tapeformer
