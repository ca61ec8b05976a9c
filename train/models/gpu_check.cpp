#include "train/models/gpu_check.h"

#include <fmt/ranges.h>

#include <cstdlib>
#include <fstream>

#include "autograd/check/kernel_check.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "core/cuda/backend.h"
#include "train/io/files.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

bool gpu_is_left_unchecked = false;

}  // namespace

void leave_the_gpu_unchecked() { gpu_is_left_unchecked = true; }

bool user_skips_the_gpu_check() {
  const char* value = std::getenv("TAPEFORMER_CUDA_UNCHECKED");
  return value != nullptr && value == std::string_view("1");
}

void check_the_gpu(const std::filesystem::path& cache) {
  const cuda::GpuBackend& gpu = cuda::GpuBackend::instance();
  note(fmt::format(
      "using {}. The CUDA back end is experimental, and has not run on a real GPU in our tests",
      gpu.description()));
  if (gpu_is_left_unchecked) return;
  if (user_skips_the_gpu_check())
    return note("warning: TAPEFORMER_CUDA_UNCHECKED is set, so a wrong kernel would go unnoticed");
  const uint32_t identity =
      checksum(read_file(gpu.plugin()), checksum(gpu.description() + TAPEFORMER_VERSION));
  const std::filesystem::path passed = cache / fmt::format("gpu-checked-{:08x}", identity);
  if (std::filesystem::exists(passed)) return;
  note("checking every kernel on it, which is done only once");
  const NoTape apart_from_the_callers;
  std::vector<std::string> wrong;
  for (const DType precision : {DType::kF32, DType::kBF16}) {
    for (const KernelCheck& result : check_kernels(precision)) {
      if (!result.passed())
        wrong.push_back(
            fmt::format("{} in {} (error {:.1e})", result.name, name_of(precision), result.error));
    }
  }
  check(wrong.empty(),
        "these kernels give wrong results on this GPU: {}. Use train.device=cpu, and please report "
        "the output of: tapeformer doctor train.device=cuda",
        fmt::join(wrong, "; "));
  std::error_code read_only;  // then the check is made each time
  std::filesystem::create_directories(passed.parent_path(), read_only);
  std::ofstream(passed) << gpu.description() << '\n';
}

}  // namespace tapeformer
