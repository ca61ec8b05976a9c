#include "core/kernel_profile.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace tapeformer {
namespace {

KernelProfile* active_profile = nullptr;

struct Work {
  std::string variant;
  double flops = 0;
};

template <typename... Arguments>
Work work_of(const Arguments&... /*arguments*/) {
  return {};
}

// In a Linear, which operand is transposed tells the three products apart.
Work work_of(const kernel::Matmul& call) {
  const char* backward = call.transpose_a ? " weight gradient" : " input gradient";
  return {call.transpose_b ? "" : backward,
          2 * static_cast<double>(call.batch * call.m * call.n * call.k)};
}

// Two products forward and four backward. Masked scores and recomputed ones are not counted.
template <typename Second>
Work work_of(const kernel::Attention& call, const Second& /*second*/) {
  const AttentionMask& mask = call.options.mask;
  const auto keys = static_cast<double>(call.keys_values.shape()[1]);
  const double reach = mask.window > 0 ? std::min(keys, static_cast<double>(mask.window)) : keys;
  const double seen = (mask.causal ? 1 : 2) * (reach - reach * reach / (2 * keys));
  const double products = std::is_same_v<Second, kernel::AttentionGradients> ? 4 : 2;
  return {"", 2 * products * seen * static_cast<double>(call.output.elements())};
}

}  // namespace

template <auto kMember>
void KernelProfile::watch(const char* name) {
  static const char* const label = name;
  active_kernels().*kMember = [](const auto&... arguments) {
    KernelProfile& profile = *active_profile;
    if (std::exchange(profile.in_call_, true)) return (profile.inner_.*kMember)(arguments...);
    const auto start = std::chrono::steady_clock::now();
    (profile.inner_.*kMember)(arguments...);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    profile.in_call_ = false;
    const Work work = work_of(arguments...);
    Entry& entry = profile.entries_[label + work.variant];
    entry = {entry.seconds + elapsed.count(), entry.flops + work.flops, entry.calls + 1};
  };
}

KernelProfile::KernelProfile() : inner_(kernels()) {
  active_profile = this;
  watch<&Kernels::zero>("zero");
  watch<&Kernels::combine>("combine");
  watch<&Kernels::copy>("copy");
  watch<&Kernels::binary>("arithmetic");
  watch<&Kernels::sum>("sum");
  watch<&Kernels::l2_norm>("gradient norm");
  watch<&Kernels::matmul>("matmul");
  watch<&Kernels::cross_entropy>("cross_entropy");
  watch<&Kernels::cross_entropy_backward>("cross_entropy backward");
  watch<&Kernels::norm>("norm");
  watch<&Kernels::norm_backward>("norm backward");
  watch<&Kernels::activation>("activation");
  watch<&Kernels::activation_backward>("activation backward");
  watch<&Kernels::embedding>("embedding");
  watch<&Kernels::embedding_backward>("embedding backward");
  watch<&Kernels::dropout>("dropout");
  watch<&Kernels::rope>("rope");
  watch<&Kernels::attention>("attention");
  watch<&Kernels::attention_backward>("attention backward");
  watch<&Kernels::mix>("mix");
  watch<&Kernels::mix_backward>("mix backward");
  watch<&Kernels::normed_linear>("normed linear");
  watch<&Kernels::normed_linear_backward>("normed linear backward");
  watch<&Kernels::sinkhorn>("sinkhorn");
  watch<&Kernels::sinkhorn_backward>("sinkhorn backward");
  watch<&Kernels::adam>("adam");
  watch<&Kernels::sgd>("sgd");
  watch<&Kernels::muon>("muon");
}

KernelProfile::~KernelProfile() {
  active_kernels() = inner_;
  active_profile = nullptr;
}

}  // namespace tapeformer
