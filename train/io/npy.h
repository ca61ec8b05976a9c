#pragma once

#include <filesystem>

#include "core/tensor.h"

namespace tapeformer {

// Writes an f32 tensor in NumPy's .npy format.
void write_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace tapeformer
