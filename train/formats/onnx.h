#pragma once

#include <filesystem>

#include "train/formats/number_formats.h"
#include "train/formats/stored_model.h"

namespace tapeformer {

// Runs the model, and writes the ops that it ran as a graph with dynamic batch and length. Throws
// an InputError that names the block unless two sizes of input lead to the same graph.
void write_onnx(const std::filesystem::path& path, const Transformer& model,
                const StoredModel& source, NumberFormat format);

// Whether a file is one that write_onnx made.
bool is_our_onnx(const std::filesystem::path& path);

}  // namespace tapeformer
