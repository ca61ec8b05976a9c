#include "core/kernel_profile.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/backend.h"

namespace tapeformer {
namespace {

KernelProfile* active_profile = nullptr;
thread_local const char* open_heading = nullptr;

std::string label_of(std::string kernel) {
  if (kernel == "binary") return "arithmetic";
  if (kernel == "l2_norm") return "gradient norm";
  if (kernel.starts_with("normed_")) kernel[kernel.find('_')] = ' ';
  if (kernel.ends_with("_backward")) kernel[kernel.rfind('_')] = ' ';
  return kernel;
}

template <typename... Arguments>
double flops_of(const Arguments&... /*arguments*/) {
  return 0;
}

double flops_of(const kernel::Matmul& call) {
  return 2 * static_cast<double>(call.batch * call.m * call.n * call.k);
}

double flops_of(const kernel::LinearGradients& call) {
  return (call.weight ? flops_of(*call.weight) : 0) + (call.input ? flops_of(*call.input) : 0);
}

// Two products forward and four backward. Masked scores and recomputed ones are not counted.
template <typename Second>
double flops_of(const kernel::Attention& call, const Second& /*second*/) {
  const AttentionMask& mask = call.options.mask;
  const auto keys = static_cast<double>(call.keys_values.shape()[1]);
  const double reach = mask.window > 0 ? std::min(keys, static_cast<double>(mask.window)) : keys;
  const double seen = (mask.causal ? 1 : 2) * (reach - reach * reach / (2 * keys));
  const double products = std::is_same_v<Second, kernel::AttentionGradients> ? 4 : 2;
  return 2 * products * seen * static_cast<double>(call.output.elements());
}

}  // namespace

KernelProfile::KernelProfile() : inner_(kernels()) {
  active_profile = this;
  for_each_kernel([]<typename Member>(Member, const char* name) {
    static const std::string label = label_of(name);
    backend().kernels.*Member::value = [](const auto&... arguments) {
      KernelProfile& profile = *active_profile;
      const auto kernel = profile.inner_.*Member::value;
      if (std::exchange(profile.in_call_, true)) return kernel(arguments...);
      const auto start = std::chrono::steady_clock::now();
      kernel(arguments...);
      backend().wait();
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      profile.in_call_ = false;
      Entry& entry = profile.entries_[open_heading != nullptr ? open_heading : label];
      entry = {entry.seconds + elapsed.count(), entry.flops + flops_of(arguments...),
               entry.calls + 1};
    };
  });
}

KernelProfile::~KernelProfile() {
  backend().kernels = inner_;
  active_profile = nullptr;
}

ProfileHeading::ProfileHeading(const char* heading)
    : outer_(std::exchange(open_heading, heading)) {}

ProfileHeading::~ProfileHeading() { open_heading = outer_; }

}  // namespace tapeformer
