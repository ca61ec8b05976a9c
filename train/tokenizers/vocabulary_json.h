#pragma once

// The tokens of a tokenizer.json, and their ids.

#include "train/io/json.h"
#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

// Fills in the tokens and the added tokens, as tables.kind spells them.
void read_vocabulary(const Json& document, TokenizerTables& tables);

// `model` is the document's member of that name.
std::optional<int32_t> id_in_vocabulary(const Json& model, const std::string& spelling);

// Throws an InputError unless it is the id of one of so many tokens.
int32_t checked_id(const Json& id, size_t tokens);

// Hugging Face ignores the ids that are written beside added tokens. Each gets its id in the
// vocabulary, or else the next one. Returns whether that changed any.
bool renumber_added_tokens(Json& document);

}  // namespace tapeformer
