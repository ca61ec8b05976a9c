#pragma once

// Ollama makes its model from a GGUF file and a Modelfile, which says how to prompt and sample it.

#include "train/formats/gguf.h"

namespace tapeformer {

// What would make Ollama misread a GGUF file that llama.cpp reads rightly, or nothing. The
// tokenizer may be null.
std::string ollama_obstacle(const ArchitectureMatch& match, const Tokenizer* tokenizer);

// Writes the Modelfile beside a GGUF file, and a second GGUF file if Ollama needs one of its own.
// Returns the end of the export's message, which says why if it wrote nothing.
std::string write_for_ollama(const std::filesystem::path& gguf, const ArchitectureMatch& match,
                             const Transformer& model, const StoredModel& source,
                             NumberFormat format);

// A GGUF file, and all that may go beside it.
Paths gguf_files(const std::filesystem::path& gguf);

// Throws an InputError if any of those exists and is not ours, or if the Modelfile was edited.
void check_is_earlier_gguf(const std::filesystem::path& gguf);

}  // namespace tapeformer
