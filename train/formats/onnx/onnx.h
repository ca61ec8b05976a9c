#pragma once

#include <filesystem>

#include "train/formats/number_formats.h"
#include "train/formats/stored_model.h"

namespace tapeformer {

// Records the model's forward pass, and writes it as a graph with dynamic batch and length. Throws
// an InputError that names the block if it cannot be recorded.
void write_onnx(const std::filesystem::path& path, const Transformer& model,
                const StoredModel& source, NumberFormat format);

// The same for a pass that reads new tokens after those in a key-value cache. An encoder-decoder's
// encoder goes into a file of its own. `spare_tokens` adds so many logits, of tokens that are never
// chosen. Returns the number of heads in each layer's cache.
int64_t write_cached_onnx(const std::filesystem::path& path, const Transformer& model,
                          const StoredModel& source, NumberFormat format, int64_t spare_tokens = 0);
std::filesystem::path encoder_beside(const std::filesystem::path& onnx);

// Whether a file is one that these made.
bool is_our_onnx(const std::filesystem::path& path);

}  // namespace tapeformer
