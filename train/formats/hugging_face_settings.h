#pragma once

// Reads the JSON files of a Hugging Face folder, and accounts for each of their keys. It needs no
// weights, so a model that we cannot run is refused before they are downloaded.

#include "train/config/config.h"
#include "train/formats/conversion.h"
#include "train/formats/metadata.h"

namespace tapeformer {

// Throws an InputError, which starts with `file`, unless we have the type that `json` names.
const Architecture& architecture_of(const Json& json, const std::string& file);

// The config that `json` gives, which is the metadata's config.json as an adapter may have
// changed it. Keys that pass only by being `vouched` for are removed from both, so that an export
// describes the model that we computed.
Config read_folder_settings(const std::filesystem::path& folder, Json& json,
                            ModelMetadata& metadata, const NamePatterns& vouched);

}  // namespace tapeformer
