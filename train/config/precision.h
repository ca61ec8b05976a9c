#pragma once

#include <string>
#include <vector>

namespace tapeformer {

// The values of train.precision, their names in the same order, and the key's line of the
// reference.
enum class PrecisionChoice { kAuto, kF32, kBF16, kInt16 };
std::vector<std::string> precision_names();
const char* precision_meaning();

}  // namespace tapeformer
