#pragma once

#include "train/formats/conversion.h"
#include "train/formats/number_formats.h"
#include "train/formats/stored_model.h"

namespace tapeformer {

// Adds what llama.cpp's version of the architecture, or of the tokenizer, cannot do. That may be
// null.
void add_gguf_obstacles(ArchitectureMatch& match, const Tokenizer* tokenizer);

// Both read the same file, unless the model has a window.
enum class GgufReader { kLlamaCpp, kOllama };

// `model` has the config `match.native`.
void write_gguf(const std::filesystem::path& path, const ArchitectureMatch& match,
                const Transformer& model, const StoredModel& source, NumberFormat format,
                GgufReader reader = GgufReader::kLlamaCpp);

// Whether a file is one that write_gguf made.
bool is_our_gguf(const std::filesystem::path& path);

}  // namespace tapeformer
