#pragma once

// transformers does not take tokenizer.json as it is. Its class for a model rebuilds parts of it
// from tokenizer_config.json, such as whether to lower-case. We write those settings into the
// document, so that they travel with it into every checkpoint and export.

#include "train/formats/known_keys.h"
#include "train/formats/metadata.h"

namespace tapeformer {

// Accounts for the keys of tokenizer_config.json, or of the older special_tokens_map.json.
void account_for_tokenizer(KnownKeys& keys);

// The class that transformers would use, without "Tokenizer" or "Fast", such as "Bert". Empty if
// it takes tokenizer.json as it is.
std::string tokenizer_class_of(const ModelMetadata& metadata);

// `tokenizer` under the metadata's settings. It gains no token beyond the embedding's `rows`.
// Throws an InputError that names a setting which it cannot follow.
Tokenizer configured(const Tokenizer& tokenizer, const ModelMetadata& metadata, int64_t rows);

// model_max_length, if it is set and is at most `context`.
std::optional<int64_t> declared_max_length(const ModelMetadata& metadata, int64_t context);

// Without its last tokens, if they are special ones that the model has no rows for and that frame
// no text. bart-large-cnn's <mask> is one.
Tokenizer without_special_tokens_past(const Tokenizer& tokenizer, int64_t rows);

}  // namespace tapeformer
