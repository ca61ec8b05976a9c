#include <cmath>

#include "autograd/ops/mixing.h"
#include "tests/core/reference.h"

namespace tapeformer {
namespace {

TEST_P(KernelTest, Mix) {
  constexpr size_t kWidth = 37;
  expect_match(
      {activations({131, 2 * kWidth}), weights({131, kWidth}), weights({131, 6})},
      [](const Vars& v) {
        return mix({v[0], v[1]}, v[2], kWidth);
      },
      [](const Arrays& a) {
        return generate(131 * kWidth * 2, [&](size_t i) {
          const size_t row = i / (2 * kWidth);
          return total(3, [&](size_t run) {
            const double x = run < 2 ? a[0][(2 * row + run) * kWidth + i % kWidth]
                                     : a[1][row * kWidth + i % kWidth];
            return a[2][row * 6 + run * 2 + i / kWidth % 2] * x;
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
