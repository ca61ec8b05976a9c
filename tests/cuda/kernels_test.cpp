// The CUDA kernels, on whichever plug-in is found: the emulator's or the real one.

#include "autograd/check/kernel_check.h"
#include "autograd/tape.h"
#include "core/device.h"
#include "tests/core/reference.h"

namespace tapeformer {
namespace {

INSTANTIATE_TEST_SUITE_P(Gpu, KernelTest,
                         ::testing::Combine(::testing::Values("cuda"),
                                            ::testing::Values(DType::kF32, DType::kBF16)),
                         [](const auto& info) { return name_of(std::get<1>(info.param)); });

TEST(GpuKernels, PassTheCheckOfFirstUse) {
  use_device(Device::kCuda);
  for (const DType precision : {DType::kF32, DType::kBF16}) {
    for (const KernelCheck& result : check_kernels(precision))
      EXPECT_LE(result.error, result.tolerance) << result.name;
  }
}

TEST(GpuKernels, RefuseATensorOfTheOtherDevice) {
  use_device(Device::kCpu);
  const Var on_cpu(Tensor::full({3}, 1));
  use_device(Device::kCuda);
  const Var on_gpu(Tensor::full({3}, 1));
  EXPECT_THAT(message_of<Error>([&] { on_gpu + on_cpu; }), HasSubstr("another device"));
  use_device(Device::kCpu);
  EXPECT_THAT(message_of<Error>([&] { on_gpu + on_cpu; }), HasSubstr("another device"));
}

}  // namespace
}  // namespace tapeformer
