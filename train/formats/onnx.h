#pragma once

#include <filesystem>

#include "nn/transformer.h"
#include "train/formats/number_formats.h"

namespace tapeformer {

// Runs the model once, and writes the ops that it ran as a graph with dynamic batch and length.
void write_onnx(const std::filesystem::path& path, const Transformer& model, NumberFormat format);

}  // namespace tapeformer
