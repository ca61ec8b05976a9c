#pragma once

// The files of a Hugging Face folder other than the weights. An imported model gets back those that
// it came with, brought up to date. One that was trained here gets its own.

#include "train/formats/conversion.h"
#include "train/formats/model_source.h"
#include "train/formats/number_formats.h"

namespace tapeformer {

// Our own keys in config.json. Without the first, a decoder of prompts and answers would come back
// as a GPT. The second is missing where sequences are laid out as under checkpoint format 1.
constexpr const char* kObjectiveKey = "tapeformer_objective";
constexpr const char* kFormatKey = "tapeformer_format";

// Whether the model was imported as this architecture.
bool came_as(const Architecture& architecture, const ModelSource& source);

// The template that lays out a prompt for this model: its task's, or else the one that it came
// with.
std::string chat_template_of(const ModelSource& source);

// The contents of generation_config.json.
Json generation_settings(const ModelSource& source);

// By name. `format` is that of the weights, if one was asked for.
std::map<std::string, std::string> files_beside_weights(const Match& match,
                                                        const ModelSource& source,
                                                        std::optional<NumberFormat> format);

void write_files(const std::filesystem::path& folder,
                 const std::map<std::string, std::string>& files);

}  // namespace tapeformer
