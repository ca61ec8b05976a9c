// The format of whisper.cpp, which is older than GGUF.
#pragma once

#include <filesystem>

#include "train/formats/conversion.h"
#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

// Adds what whisper.cpp cannot do. The tokenizer may be null.
void add_whisper_cpp_obstacles(ArchitectureMatch& match, const Tokenizer* tokenizer);

// `model` has the config `match.native`. Its matrices are stored in f16.
void write_whisper_cpp(const std::filesystem::path& path, const ArchitectureMatch& match,
                       const Transformer& model, const Tokenizer& tokenizer);

// Whether a file is one that write_whisper_cpp made.
bool is_our_whisper_cpp(const std::filesystem::path& path);

}  // namespace tapeformer
