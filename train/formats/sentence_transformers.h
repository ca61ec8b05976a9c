#pragma once

// The files with which sentence-transformers makes an embedder of a bare model.

#include "train/formats/stored_model.h"

namespace tapeformer {

// If the folder lists its stages, gives `source` their pooling, normalising and length, and puts
// their settings for the tokenizer in its metadata. Throws an InputError for any that we lack.
void read_embedder(const std::filesystem::path& folder, StoredModel& source);

// Adds them to `files` for an embedder, and removes them for any other model.
void write_embedder(const StoredModel& source, std::map<std::string, std::string>& files);

}  // namespace tapeformer
