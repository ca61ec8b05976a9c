#pragma once

#include <string>

namespace tapeformer {

enum class Device { kCpu, kCuda };

// Chooses where new tensors are made and kernels run, for the whole process. A tensor stays on its
// device, and ops refuse it while another is in use. CUDA is experimental; see docs/gpu.md.
void use_device(Device device);

// Sets how many threads the kernels use. 0 asks for the default: the physical cores that the
// affinity mask, OMP_NUM_THREADS and a container's CPU quota allow. Neither may exceed
// OMP_THREAD_LIMIT. Kernels treat denormal numbers as zero, and leave each thread's floating-point
// mode as it was.
void set_thread_count(int count);
int thread_count();

enum class Bf16Support {
  kNone,
  kEmulated,  // TAPEFORMER_EMULATE_BF16 is set: bf16's rounding, at less than the speed of f32
  kNative,
};
Bf16Support bf16_support();

// The instruction set that the vector kernels run on, such as "AVX2".
std::string vector_target();

}  // namespace tapeformer
