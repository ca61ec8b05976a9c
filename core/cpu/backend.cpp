#include "core/cpu/backend.h"

#include <hwy/highway.h>

#include <cstring>

#include "core/check.h"
#include "core/cpu/slabs.h"
#include "core/cpu/threads.h"
#include "core/device.h"

namespace tapeformer {
namespace {

Kernels cpu_kernels() {
  if (HWY_ARCH_X86 && !cpu::has_avx512()) hwy::DisableTargets(HWY_AVX2 - 1);  // all the wider ones
  static Kernels table;
  for (const auto install :
       {cpu::install_activation, cpu::install_attention, cpu::install_dropout,
        cpu::install_elementwise, cpu::install_embedding, cpu::install_indexing,
        cpu::install_matmul, cpu::install_blocked_matmul, cpu::install_mix, cpu::install_norm,
        cpu::install_normed_linear, cpu::install_optimizer, cpu::install_reduce, cpu::install_rope,
        cpu::install_sinkhorn, cpu::install_softmax}) {
    install(table);
  }
  Kernels flushing{};
  for_each_kernel([&]<typename Member>(Member, const char*) {
    flushing.*Member::value = [](const auto&... arguments) {
      const cpu::FlushDenormals for_this_call;
      (table.*Member::value)(arguments...);
    };
  });
  return flushing;
}

// A kernel has finished when its call returns, so there is never anything to wait for.
class CpuBackend : public Backend {
 public:
  CpuBackend() : Backend(cpu_kernels()) {}

  bool shares_host_memory() const override { return true; }

  std::byte* allocate(size_t bytes) override { return slabs_.allocate(bytes); }
  void release(std::byte* memory) override { slabs_.release(memory); }

  void upload(std::byte* device, const std::byte* host, size_t bytes) override {
    std::memcpy(device, host, bytes);
  }
  void download(std::byte* host, const std::byte* device, size_t bytes) override {
    std::memcpy(host, device, bytes);
  }
  void wait() override {}

 private:
  cpu::Slabs slabs_;
};

const std::vector<int64_t>& machine_targets() {
  cpu::backend();  // which rules out what oneDNN may not use
  static const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  return targets;
}

}  // namespace

// Never destroyed: tensors in static storage may outlive any other object.
Backend& cpu::backend() {
  static Backend* const instance = new CpuBackend;
  return *instance;
}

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
    backend().kernels = cpu_kernels();
    return;
  }
  fail("this machine cannot run the vector target {}", name);
}

}  // namespace tapeformer
