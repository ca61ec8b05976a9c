#pragma once

#include "train/models/loading.h"

namespace tapeformer {

// The names of the formats that can hold this model exactly. The tokenizer may be null.
std::vector<std::string> export_formats(const ModelConfig& model, const Tokenizer* tokenizer);

// Writes the model whole or not at all, and notes what it wrote. Where the format cannot hold the
// model, throws an InputError that names the keys in the way and the formats that can. The weights
// are f32 unless `dtype` is "f16", "bf16" or "q8_0". An hf or peft export is read back and
// compared with the model before it replaces anything. `kv_cache` gives an ONNX graph a cache.
void export_model(StoredModel source, const std::string& format_name,
                  const std::filesystem::path& out, const std::optional<std::string>& dtype = {},
                  bool kv_cache = false);

// A shell command that runs such an export, or nothing if its format has no program of its own.
std::string command_for_export(const StoredModel& source, const std::string& format_name,
                               const std::filesystem::path& out);

}  // namespace tapeformer
