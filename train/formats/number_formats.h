#pragma once

// The types that weights are stored in outside.

#include <string>

#include "core/tensor.h"

namespace tapeformer {

enum class NumberFormat { kF32, kF16, kBF16, kQ8 };

// GGUF's Q8_0 stores runs of this many values as one f16 scale and a signed byte each.
constexpr int64_t kQ8Block = 32;

int64_t encoded_size(int64_t elements, NumberFormat format);
// Rounds to nearest even. Throws, naming the tensor, if a value is not finite or is too large for
// f16. Every export passes each tensor through here, so this is also where one can be stopped.
std::string encode_numbers(const Tensor& values, NumberFormat format, const std::string& name);
Tensor decode_numbers(std::string_view bytes, NumberFormat format, const Shape& shape);  // not kQ8

}  // namespace tapeformer
