#include <cmath>

#include "autograd/ops/mixing.h"
#include "tests/core/reference.h"

namespace tapeformer {
namespace {

TEST_P(KernelTest, NormedLinear) {
  constexpr size_t kWidth = 101, kOutputs = 7;
  expect_match(
      {activations({131, kWidth}), weights({kOutputs, kWidth})},
      [](const Vars& v) { return normed_linear(v[0], v[1], 0.25F); },
      [](const Arrays& a) {
        return generate(131 * kOutputs, [&](size_t i) {
          const double* x = &a[0][i / kOutputs * kWidth];
          return total(kWidth, [&](size_t j) { return x[j] * a[1][i % kOutputs * kWidth + j]; }) /
                 std::sqrt(total(kWidth, [&](size_t j) { return x[j] * x[j]; }) / kWidth + 0.25);
        });
      });
}

TEST_P(KernelTest, Mix) {
  constexpr size_t kWidth = 37;
  expect_match(
      {activations({131, 2 * kWidth}), weights({131, kWidth}), weights({131, 15})},
      [](const Vars& v) {
        return mix({v[0], v[1]}, v[2], kWidth);
      },
      [](const Arrays& a) {
        return generate(131 * kWidth * 5, [&](size_t i) {
          const size_t row = i / (5 * kWidth);
          return total(3, [&](size_t run) {
            const double x = run < 2 ? a[0][(2 * row + run) * kWidth + i % kWidth]
                                     : a[1][row * kWidth + i % kWidth];
            return a[2][row * 15 + run * 5 + i / kWidth % 5] * x;
          });
        });
      });
}

TEST_P(KernelTest, Sinkhorn) {
  expect_match(
      {weights({131, 9})}, [](const Vars& v) { return sinkhorn(v[0], 4); },
      [](const Arrays& a) {
        Values x = generate(a[0].size(), [&](size_t i) { return std::exp(a[0][i]); });
        for (int round = 0; round < 4; ++round) {
          x = generate(x.size(), [&](size_t i) {
            return x[i] / total(3, [&](size_t j) { return x[i / 3 * 3 + j]; });
          });
          x = generate(x.size(), [&](size_t i) {
            return x[i] / total(3, [&](size_t j) { return x[i / 9 * 9 + 3 * j + i % 3]; });
          });
        }
        return x;
      });
}

}  // namespace
}  // namespace tapeformer
