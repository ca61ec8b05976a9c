// The kernel tests, on each instruction set that this processor has.

#include "core/cpu/backend.h"
#include "tests/core/reference.h"

namespace tapeformer {

INSTANTIATE_TEST_SUITE_P(Targets, KernelTest,
                         ::testing::Combine(::testing::ValuesIn(cpu::vector_targets()),
                                            ::testing::Values(DType::kF32, DType::kBF16)),
                         [](const auto& info) {
                           return std::get<0>(info.param) + "_" + name_of(std::get<1>(info.param));
                         });

}  // namespace tapeformer
