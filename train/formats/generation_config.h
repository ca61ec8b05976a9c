#pragma once

// A published model's settings for generation, and for the spectrograms of speech.

#include "nn/generation.h"
#include "train/formats/known_keys.h"
#include "train/formats/metadata.h"

namespace tapeformer {

// The keys that decoding_rules_of and declared_language read.
const std::vector<std::string>& decoding_keys();

// Accounts for the keys of generation_config.json, which older models keep in config.json. Unless
// they are `in_force`, transformers ignores them.
void account_for_generation(KnownKeys& keys, bool in_force);

// What those settings ask of each token. Null if it is nothing.
std::shared_ptr<const DecodingRules> decoding_rules_of(const ModelMetadata& metadata);

// For a model of speech: the code of the language that those settings fix, such as "de", if any.
// Throws an InputError if the tokenizer lacks it, or if they ask for a translation.
std::optional<std::string> declared_language(const ModelMetadata& metadata,
                                             const Tokenizer& tokenizer);

// Accounts for the settings of Whisper's feature extractor, which must be those of data/audio.h.
void account_for_features(KnownKeys& keys, const ModelConfig& model);

}  // namespace tapeformer
