#pragma once

#include <filesystem>

namespace tapeformer {

// Compares each kernel on the GPU in use with a reference, and throws if one is wrong. A file in
// `cache` remembers that this card, driver and build have passed.
void check_the_gpu(const std::filesystem::path& cache);

}  // namespace tapeformer
