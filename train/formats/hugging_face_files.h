#pragma once

// The files of a Hugging Face folder other than the weights. An imported model gets back those that
// it came with, brought up to date. One that was trained here gets its own.

#include "train/formats/conversion.h"
#include "train/formats/number_formats.h"
#include "train/formats/stored_model.h"

namespace tapeformer {

// Our own keys in config.json. Without the first, a decoder of prompts and answers would come back
// as a GPT. The second is missing where sequences are laid out as under checkpoint format 1.
constexpr const char* kObjectiveKey = "tapeformer_objective";
constexpr const char* kFormatKey = "tapeformer_format";
// The columns that the model was trained with, by role.
constexpr const char* kRolesKey = "tapeformer_roles";

void set_unless_given(Json& json, const char* key, const Json& value);

// The padding token or, if there is none, the end token.
int32_t padding_id(const Tokenizer& tokenizer);

// transformers classifies a decoder's text by its last token that is not padding. So this is a
// padding token that does not close each text, if there is one.
std::optional<int32_t> classifier_padding_id(const Tokenizer& tokenizer);

// Whether it comes from a run, as opposed to a folder that was only imported.
bool was_trained_here(const StoredModel& source);

// For a model of speech that knows several languages: the code of the one that it was tuned on,
// here or elsewhere.
std::optional<std::string> trained_language(const StoredModel& source);

// Whether the model was imported as this architecture.
bool came_as(const Architecture& architecture, const StoredModel& source);

// The template that lays out a prompt for this model: its task's, or else the one that it came
// with. A model that gives labels or vectors has none.
std::string chat_template_of(const StoredModel& source);

// The contents of generation_config.json.
Json generation_settings(const StoredModel& source);

// By name. `format` is that of the weights, if one was asked for.
std::map<std::string, std::string> files_beside_weights(const ArchitectureMatch& match,
                                                        const StoredModel& source,
                                                        std::optional<NumberFormat> format);

void write_files(const std::filesystem::path& folder,
                 const std::map<std::string, std::string>& files);

}  // namespace tapeformer
