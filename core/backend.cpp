#include "core/backend.h"

#include <utility>

#include "core/cpu/backend.h"
#include "core/cuda/backend.h"
#include "core/device.h"

namespace tapeformer {
namespace {

Backend* chosen_backend = nullptr;
Backend* gpu_backend = nullptr;  // while that is the device in use

}  // namespace

void use_device(Device device) {
  if (chosen_backend != nullptr) return;  // that one holds for its scope
  if (device == Device::kCuda || gpu_backend != nullptr)
    gpu_backend = device == Device::kCuda ? &cuda::GpuBackend::instance() : nullptr;
}

Backend& backend() {
  if (chosen_backend != nullptr) return *chosen_backend;
  return gpu_backend != nullptr ? *gpu_backend : cpu::backend();
}

const Kernels& kernels() { return backend().kernels; }

void kernel::compute_in_turn(const LinearGradients& gradients) {
  if (gradients.bias) kernels().sum(*gradients.bias);
  if (gradients.weight) kernels().matmul(*gradients.weight);
  if (gradients.input) kernels().matmul(*gradients.input);
}

UseBackend::UseBackend(Backend& chosen) : outer_(std::exchange(chosen_backend, &chosen)) {}

UseBackend::~UseBackend() { chosen_backend = outer_; }

}  // namespace tapeformer
