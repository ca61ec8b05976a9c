#include "core/cpu/backend.h"

#include <hwy/highway.h>

#include "core/check.h"
#include "core/device.h"

namespace tapeformer {
namespace {

Kernels cpu_kernels() {
  if (HWY_ARCH_X86 && !cpu::has_avx512()) hwy::DisableTargets(HWY_AVX2 - 1);  // all the wider ones
  Kernels table{};
  for (const auto install :
       {cpu::install_activation, cpu::install_attention, cpu::install_dropout,
        cpu::install_elementwise, cpu::install_embedding, cpu::install_matmul,
        cpu::install_blocked_matmul, cpu::install_mix, cpu::install_norm,
        cpu::install_normed_linear, cpu::install_optimizer, cpu::install_reduce, cpu::install_rope,
        cpu::install_sinkhorn, cpu::install_softmax}) {
    install(table);
  }
  return table;
}

const std::vector<int64_t>& machine_targets() {
  kernels();  // which rules out what oneDNN may not use
  static const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  return targets;
}

}  // namespace

Kernels& active_kernels() {
  static Kernels table = cpu_kernels();
  return table;
}

const Kernels& kernels() { return active_kernels(); }

std::string vector_target() { return hwy::TargetName(machine_targets().front()); }

std::vector<std::string> cpu::vector_targets() {
  std::vector<std::string> names;
  for (const int64_t target : machine_targets()) names.emplace_back(hwy::TargetName(target));
  return names;
}

void cpu::use_vector_target(const std::string& name) {
  for (const int64_t target : machine_targets()) {
    if (name != hwy::TargetName(target)) continue;
    hwy::SetSupportedTargetsForTest(target);
    active_kernels() = cpu_kernels();
    return;
  }
  fail("this machine cannot run the vector target {}", name);
}

}  // namespace tapeformer
