#include "train/config/config.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"

namespace tapeformer {

void Config::refuse_keys(const std::vector<std::string>& keys, const std::string& message) const {
  std::vector<std::string> places;
  for (const std::string& key : keys) {
    const auto found = origins.find(key);
    if (found != origins.end() && std::ranges::count(places, found->second) == 0) {
      places.push_back(found->second);
    }
  }
  refuse("{}{}{}", fmt::join(places, " and "), places.empty() ? "" : ": ", message);
}

void Config::validate() const {
  try {
    model.validate();
  } catch (const ConfigError& error) {
    refuse_keys(error.keys(), error.what());
  }
}

DType prepare_device(const Config& config) {
  set_thread_count(static_cast<int>(config.train.threads));
  if (config.train.precision == PrecisionChoice::kAuto) {
    return bf16_support() == Bf16Support::kNative ? DType::kBF16 : DType::kF32;
  }
  if (config.train.precision == PrecisionChoice::kF32) return DType::kF32;
  if (bf16_support() == Bf16Support::kNone) {
    config.refuse_keys({"train.precision"},
                       "train.precision: bf16 needs AVX-512 BF16 or AMX instructions, which this "
                       "processor lacks or ONEDNN_MAX_CPU_ISA hides. Use auto or f32, or set "
                       "TAPEFORMER_EMULATE_BF16=1 to get bf16's rounding without its speed");
  }
  return DType::kBF16;
}

}  // namespace tapeformer
