#pragma once

#include <filesystem>

namespace tapeformer {

// Compares each kernel on the GPU in use with a reference, and throws if one is wrong. A file in
// `cache` remembers that this card, driver and build have passed.
void check_the_gpu(const std::filesystem::path& cache);

// Turns that check off, for a caller that makes its own.
void leave_the_gpu_unchecked();

// Whether TAPEFORMER_CUDA_UNCHECKED is 1, which also turns it off.
bool user_skips_the_gpu_check();

}  // namespace tapeformer
