#include "core/machine.h"
#include "train/config/config.h"
#include "train/config/gpu.h"

namespace tapeformer {

std::vector<std::string> precision_names() { return {"auto", "f32", "bf16", "int16"}; }

const char* precision_meaning() {
  return "The type of matrix operands. `auto` is bf16 on a GPU or where the processor has "
         "instructions for it, "
         "and otherwise int16 where it has AVX2; "
         "commands that write text take it as f32.";
}

DType prepare_device(const Config& config) {
  set_thread_count(static_cast<int>(config.train.threads));
  if (config.train.device == Device::kCuda) return prepare_gpu(config);
  use_device(Device::kCpu);
  if (config.train.precision == PrecisionChoice::kAuto) {
    if (bf16_support() == Bf16Support::kNative) return DType::kBF16;
    return has_int16_products() ? DType::kInt16 : DType::kF32;
  }
  if (config.train.precision == PrecisionChoice::kF32) return DType::kF32;
  if (config.train.precision == PrecisionChoice::kInt16) {
    if (!has_int16_products()) {
      config.refuse_keys({"train.precision"},
                         "train.precision: int16 needs AVX2 or AVX-512, which this processor "
                         "lacks. Use auto or f32");
    }
    return DType::kInt16;
  }
  if (bf16_support() == Bf16Support::kNone) {
    config.refuse_keys({"train.precision"},
                       "train.precision: bf16 needs AVX-512 BF16 or AMX instructions, which this "
                       "processor lacks or ONEDNN_MAX_CPU_ISA hides. Use auto or f32, or set "
                       "TAPEFORMER_EMULATE_BF16=1 to get bf16's rounding without its speed");
  }
  return DType::kBF16;
}

}  // namespace tapeformer
