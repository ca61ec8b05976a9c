#pragma once

#include "train/formats/conversion.h"
#include "train/formats/stored_model.h"

namespace tapeformer {

// Writes the adapters of `model` as a folder of the PEFT library, with its head if that was
// trained. `files` are those that a whole export would have beside its weights.
void write_peft(const std::filesystem::path& folder, const ArchitectureMatch& match,
                const Transformer& model, const LoraConfig& lora, const std::string& base,
                std::map<std::string, std::string> files, NumberFormat format);

}  // namespace tapeformer
