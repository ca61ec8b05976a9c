#include <set>

#include "autograd/check/kernel_check.h"
#include "core/backend.h"
#include "tests/support.h"

namespace tapeformer {
namespace {

// Lets a test put other functions in the table of kernels.
class KernelChecks : public ::testing::Test {
 protected:
  KernelChecks() { real = kernels(); }
  ~KernelChecks() override { backend().kernels = real; }

  static std::vector<std::string> failures(DType precision) {
    std::vector<std::string> names;
    for (const KernelCheck& result : check_kernels(precision)) {
      if (!result.passed()) names.push_back(result.name);
    }
    return names;
  }

  static inline Kernels real;
};

TEST_F(KernelChecks, PassInEachPrecisionAndCallEveryKernel) {
  static std::set<std::string> uncalled;
  for_each_kernel([]<typename Member>(Member, const char* name) {
    static const std::string own_name = name;
    uncalled.insert(name);
    backend().kernels.*Member::value = [](const auto&... arguments) {
      uncalled.erase(own_name);
      (real.*Member::value)(arguments...);
    };
  });
  for (const DType precision : {DType::kF32, DType::kBF16, DType::kInt16}) {
    EXPECT_THAT(failures(precision), ::testing::IsEmpty()) << name_of(precision);
  }
  EXPECT_THAT(uncalled, ::testing::IsEmpty());
}

TEST_F(KernelChecks, NameAKernelThatIsWrongForwardOrBackward) {
  backend().kernels.activation = [](const kernel::BiasActivation& call, const Tensor& y) {
    real.activation({Activation::kGeluTanh, call.x, call.bias}, y);
  };
  backend().kernels.softmax_backward = [](const Tensor&, const Tensor& dy, const Destination& dx) {
    real.softmax_backward(dy, dy, dx);
  };
  EXPECT_THAT(failures(DType::kF32), ElementsAre("activation", "softmax", "softmax of long rows"));
}

}  // namespace
}  // namespace tapeformer
