#include "train/models/compute.h"

#include "core/cuda/backend.h"
#include "core/machine.h"
#include "train/config/config.h"
#include "train/models/gpu_check.h"

namespace tapeformer {
namespace {

DType gpu_precision(const Config& config) {
  if (config.train.precision == PrecisionChoice::kInt16) {
    config.refuse_keys(
        {"train.precision", "train.device"},
        "train.precision: int16 is for the CPU. With train.device: cuda, use auto, bf16 or f32");
  }
  return config.train.precision == PrecisionChoice::kF32 ? DType::kF32 : DType::kBF16;
}

DType cpu_precision(const Config& config) {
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

}  // namespace

Compute choose_compute(const Config& config) {
  const bool on_gpu = config.train.device == Device::kCuda;
  const Compute compute{config.train.device, static_cast<int>(config.train.threads),
                        on_gpu ? gpu_precision(config) : cpu_precision(config)};
  if (on_gpu) {
    const UseCompute in_use(compute.in_f32());
    [[maybe_unused]] static const bool checked = (check_the_gpu(cache_root(config.data)), true);
  }
  return compute;
}

Device current_device() {
  return dynamic_cast<cuda::GpuBackend*>(&backend()) != nullptr ? Device::kCuda : Device::kCpu;
}

UseCompute::UseCompute(const Compute& compute)
    : outer_device_(current_device()),
      outer_threads_(thread_count()),
      precision_(compute.precision) {
  use_device(compute.device);
  if (compute.threads > 0) set_thread_count(compute.threads);
}

UseCompute::~UseCompute() {
  use_device(outer_device_);
  set_thread_count(outer_threads_);
}

}  // namespace tapeformer
