#pragma once

// Our own model type in a Hugging Face folder, for a model that no stock type can hold. Its
// config.json has our config's keys, and its tensors have our names. So we read it without running
// the modelling file that transformers needs.

#include "train/formats/architectures/architecture.h"
#include "train/formats/stored_model.h"

namespace tapeformer {

constexpr const char* kModelingFile = "modeling_tapeformer.py";

const Architecture& own_architecture();

// Writes the whole folder, which exists and is empty.
void write_own_type(const std::filesystem::path& folder, const Transformer& model,
                    const StoredModel& source, std::optional<NumberFormat> format);

// Throws an InputError if the folder's modelling file is not the one that was exported, as we would
// then compute something else than it does. `json` is its config.json.
void check_modeling_file(const std::filesystem::path& folder, const Json& json,
                         const NamePatterns& vouched);
// Throws an InputError if an export to this folder would lose a modelling file that someone edited.
void check_modeling_file_is_replaceable(const std::filesystem::path& folder);
// Whether a stored tensor is a constant of such a file, which our model makes for itself.
bool is_modeling_constant(const std::string& name);

}  // namespace tapeformer
