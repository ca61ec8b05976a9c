// Sizes are odd, so that every kernel meets a partial vector, and some are large enough to thread.

#include <cmath>
#include <numbers>
#include <numeric>

#include "autograd/ops/windows.h"
#include "autograd/tape.h"
#include "core/kernels.h"
#include "core/random.h"
#include "tests/core/reference.h"
#include "tests/support.h"

namespace tapeformer {
namespace {

TEST_P(KernelTest, Bf16RoundsToNearestEven) {
  const Tensor exact = Tensor::from_floats({5}, {1 + 0x1p-8F, 1 + 0x3p-8F, 1 + 0x1p-8F + 0x1p-20F,
                                                 -INFINITY, std::bit_cast<float>(~0U)});
  EXPECT_THAT(exact.to(DType::kBF16).to_vector(),
              ElementsAre(1, 1 + 0x1p-6F, 1 + 0x1p-7F, -INFINITY, ::testing::IsNan()));
}

TEST_P(KernelTest, Linear) {
  // Between them: one row, a few, and each of the three sides as the longest and longer than a
  // block.
  for (const Shape& sizes : {Shape{1, 5, 3},
                             {1, 71, 307},
                             {9, 14, 21},
                             {13, 19, 7},
                             {401, 23, 37},
                             {15, 531, 97},
                             {17, 33, 803}}) {
    const size_t n = sizes[1];
    const size_t k = sizes[2];
    expect_match(
        {activations({sizes[0], sizes[2]}), weights({sizes[1], sizes[2]}), weights({sizes[1]})},
        [](const Vars& v) { return linear(v[0], v[1], v[2]); },
        [&](const Arrays& a) {
          return generate(sizes[0] * n, [&](size_t i) {
            const double* x = &a[0][i / n * k];
            return std::inner_product(x, x + k, &a[1][i % n * k], a[2][i % n]);
          });
        });
  }
}

TEST_P(KernelTest, BatchedMatmul) {
  expect_match(
      {activations({3, 13, 17}), activations({3, 17, 21})},
      [](const Vars& v) { return matmul(v[0], v[1]); },
      [](const Arrays& a) {
        return generate(3UL * 13 * 21, [&](size_t i) {
          return total(17, [&](size_t k) {
            return a[0][i / 21 * 17 + k] * a[1][(i / 273 * 17 + k) * 21 + i % 21];
          });
        });
      });
}

TEST_P(KernelTest, ArithmeticAndFunctions) {
  expect_match(
      {activations({3, 131, 37}), activations({131, 1}), activations({37})},
      [](const Vars& v) {
        return tanh(v[0] * v[1]) - sigmoid(v[2] + v[0]) / exp(v[1]) + log(v[0] * v[0] + 1);
      },
      [](const Arrays& a) {
        return generate(a[0].size(), [&](size_t i) {
          const double x = a[0][i];
          const double y = a[1][i / 37 % 131];
          return std::tanh(x * y) - 1 / (1 + std::exp(-x - a[2][i % 37])) / std::exp(y) +
                 std::log(x * x + 1);
        });
      });
}

TEST_P(KernelTest, SumsAndLayout) {
  expect_match(
      {activations({3, 131, 67})},
      [](const Vars& v) {
        return concat({sum(v[0], 1), mean(slice(transpose(v[0]), 2, 1, 130), 2)}, 0);
      },
      [](const Arrays& a) {
        return generate(2UL * 3 * 67, [&](size_t i) {
          const auto element = [&](size_t row) {
            return a[0][(i / 67 % 3 * 131 + row) * 67 + i % 67];
          };
          const double all = total(131, element);
          return i < 201 ? all : (all - element(0) - element(130)) / 129;
        });
      });
}

Values normalised(const Values& x, size_t width, NormKind kind) {
  Values y;
  for (const double* row = x.data(); row < x.data() + x.size(); row += width) {
    const auto count = static_cast<double>(width);
    const double mean =
        kind == NormKind::kRmsNorm ? 0 : std::accumulate(row, row + width, 0.0) / count;
    const double variance =
        total(width, [&](size_t i) { return std::pow(row[i] - mean, 2); }) / count;
    for (size_t i = 0; i < width; ++i) y.push_back((row[i] - mean) / std::sqrt(variance + 1e-5));
  }
  return y;
}

TEST_P(KernelTest, Norms) {
  constexpr int64_t kWidth = 85;  // a bundle of the widest vectors, one more, and part of one
  for (const NormKind kind : {NormKind::kLayerNorm, NormKind::kRmsNorm}) {
    for (const float alpha : {1.0F, 1.5F}) {
      const NormOptions options{kind, 1e-5F, alpha, dtype()};
      expect_match(
          {weights({83, kWidth}), activations({83, kWidth}), weights({kWidth}), weights({kWidth})},
          [&](const Vars& v) {
            const SumAndNorm fused = add_norm(v[0], v[1], v[2], v[3], options);
            return fused.sum + fused.normalised + norm(v[1], v[3], {}, options);
          },
          [&](const Arrays& a) {
            const Values sum =
                generate(a[0].size(), [&](size_t i) { return alpha * a[0][i] + a[1][i]; });
            const Values first = normalised(sum, kWidth, kind);
            const Values second = normalised(a[1], kWidth, kind);
            return generate(sum.size(), [&](size_t i) {
              return sum[i] + first[i] * a[2][i % kWidth] + (1 + second[i]) * a[3][i % kWidth];
            });
          });
    }
  }
}

TEST_P(KernelTest, QueryKeyNormByHeadAndWhole) {
  expect_match(
      {activations({2, 3, 40}), weights({5}), weights({10})},
      [](const Vars& v) {
        return query_key_norm(v[0], {4, 2, 5}, v[1], v[2], {NormKind::kRmsNorm});
      },
      [](const Arrays& a) {
        const Values by_head = normalised(a[0], 5, NormKind::kRmsNorm);
        const Values whole = normalised(a[0], 10, NormKind::kRmsNorm);
        return generate(a[0].size(), [&](size_t i) {
          if (i % 40 < 20) return by_head[i] * a[1][i % 5];
          return i % 40 < 30 ? whole[i] * a[2][i % 10] : a[0][i];
        });
      });
}

double activate(Activation kind, double x) {
  if (kind == Activation::kRelu) return std::max(x, 0.0);
  if (kind == Activation::kReluSquared) return x > 0 ? x * x : 0;
  if (kind == Activation::kGelu || kind == Activation::kGeGluExact)
    return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
  if (kind == Activation::kSwiGlu) return x / (1 + std::exp(-x));
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

constexpr std::array kActivations = {
    Activation::kRelu,   Activation::kGelu,  Activation::kGeluTanh,  Activation::kReluSquared,
    Activation::kSwiGlu, Activation::kGeGlu, Activation::kGeGluExact};

TEST_P(KernelTest, Activations) {
  for (const Activation kind : kActivations) {
    const size_t width = is_gated(kind) ? 85 : 170;
    // An unrounded bias, so that no sum lands exactly on ReLU's corner.
    expect_match(
        {activations({75, 170}), Var::leaf(Random(5).normal({170}))},
        [&](const Vars& v) { return activation(kind, v[0], v[1]); },
        [&](const Arrays& a) {
          return generate(75 * width, [&](size_t i) {
            const auto in = [&](size_t column) {
              return a[0][i / width * 170 + column] + a[1][column];
            };
            return activate(kind, in(i % width)) * (is_gated(kind) ? in(i % width + width) : 1);
          });
        });
  }
}

TEST_P(KernelTest, ActivationsAreFarMoreExactThanBf16) {
  std::vector<float> steps;
  for (int i = -1600; i <= 1600; ++i) steps.push_back(static_cast<float>(i) / 128);
  const Tensor x = Tensor::from_floats({1, std::ssize(steps)}, steps).to(dtype());
  const std::vector<float> inputs = x.to_vector();
  for (const Activation kind : {Activation::kGelu, Activation::kGeluTanh}) {
    const Tensor y = Tensor::empty(x.shape());
    kernels().activation({kind, x}, y);
    const std::vector<float> results = y.to_vector();
    for (size_t i = 0; i < inputs.size(); ++i) {
      const double expected = activate(kind, inputs[i]);
      ASSERT_NEAR(results[i], expected, 5e-4 * std::abs(expected) + 1e-6) << inputs[i];
    }
  }
}

TEST_P(KernelTest, ExtremeInputsGiveFiniteGradientsAndANanIsPassedOn) {
  const Tensor target = Tensor::from_ints({1}, {1});
  std::vector<std::function<Var(const Var&)>> ops = {
      softmax, sigmoid, [&](const Var& x) { return cross_entropy(x, target); }};
  for (const Activation kind : kActivations) {
    ops.emplace_back([kind](const Var& x) { return activation(kind, x); });
  }
  for (const auto& op : ops) {
    Tape tape;
    const Var x = Var::leaf(Tensor::from_floats({1, 4}, {1e4F, -1e4F, 0, 1e4F}).to(dtype()));
    const Var y = sum(op(x));
    tape.backward(y);
    EXPECT_TRUE(std::isfinite(y.value().item()));
    EXPECT_TRUE(std::isfinite(sum(Var(x.gradient())).value().item()));
    const Var poisoned(Tensor::from_floats({1, 4}, {NAN, 1, 2, 3}).to(dtype()));
    EXPECT_TRUE(std::isnan(sum(op(poisoned)).value().item()));
  }
}

TEST_P(KernelTest, SoftmaxAndCrossEntropy) {
  constexpr size_t kRows = 47;
  constexpr size_t kClasses = 67;
  const auto log_sum = [&](const Values& x, size_t row) {
    return std::log(total(kClasses, [&](size_t i) { return std::exp(x[row * kClasses + i]); }));
  };
  expect_match(
      {activations({kRows, kClasses})}, [](const Vars& v) { return softmax(v[0]); },
      [&](const Arrays& a) {
        const Values sums = generate(kRows, [&](size_t row) { return log_sum(a[0], row); });
        return generate(a[0].size(),
                        [&](size_t i) { return std::exp(a[0][i] - sums[i / kClasses]); });
      });
  std::vector<int32_t> targets;
  targets.reserve(kRows);
  for (size_t row = 0; row < kRows; ++row) {
    targets.push_back(row % 5 == 1 ? kNoTarget : static_cast<int32_t>(66 - row * 7 % kClasses));
  }
  for (const LossOptions options : {LossOptions{}, LossOptions{0.1F, 0.01F}}) {
    expect_match(
        {activations({kRows, kClasses})},
        [&](const Vars& v) {
          return cross_entropy(v[0], Tensor::from_ints({kRows}, targets), options);
        },
        [&](const Arrays& a) {
          return generate(kRows, [&](size_t row) {
            if (targets[row] == kNoTarget) return 0.0;
            const double z = log_sum(a[0], row);
            const double smoothing = options.label_smoothing;
            return options.z_loss * z * z + total(kClasses, [&](size_t i) {
                     const double hit = static_cast<int32_t>(i) == targets[row] ? 1 : 0;
                     return ((1 - smoothing) * hit + smoothing / kClasses) *
                            (z - a[0][row * kClasses + i]);
                   });
          });
        });
  }
}

TEST_P(KernelTest, EmbeddingAddsUpRepeatedIds) {
  std::vector<int32_t> ids(400, 3);
  for (int32_t i = 0; i < 400; i += 3) ids[i] = i % 10;  // row 10 is never used
  expect_match(
      {weights({11, 37})},
      [&](const Vars& v) { return embedding(v[0], Tensor::from_ints({400}, ids), 2); },
      [&](const Arrays& a) {
        return generate(400UL * 37,
                        [&](size_t i) { return 2 * a[0][ids[i / 37] * 37UL + i % 37]; });
      });
}

TEST_P(KernelTest, Dropout) {
  const Tensor keys = Tensor::from_ints({3, 2}, {1, 2, 3, 4, -5, 6});
  const auto mask_of = [](const Tensor& rows, uint32_t site) {
    return dropout(Var(Tensor::full({rows.rows(), 101, 37}, 1)), 0.25F, rows, site).value();
  };
  const std::vector<float> mask = mask_of(keys, 7).to_vector();
  const std::vector<float> other = mask_of(keys, 8).to_vector();
  const auto count = static_cast<double>(mask.size());
  EXPECT_NEAR(static_cast<double>(std::ranges::count(mask, 0.0F)) / count, 0.25, 0.015);
  EXPECT_NEAR(std::inner_product(mask.begin(), mask.end(), other.begin(), 0.0) / count, 1, 0.03);
  // A sequence's mask does not depend on its neighbours.
  EXPECT_EQ(
      largest_difference(mask_of(keys.view(4, {1, 2}), 7), mask_of(keys, 7).view(7474, {3737})), 0);
  expect_match(
      {activations({3, 101, 37})}, [&](const Vars& v) { return dropout(v[0], 0.25F, keys, 7); },
      [&](const Arrays& a) {
        return generate(mask.size(), [&](size_t i) { return mask[i] == 0 ? 0 : a[0][i] / 0.75; });
      });
}

TEST_P(KernelTest, Windows) {
  for (const int64_t stride : {1, 2}) {
    const int64_t rows = (9 + stride - 1) / stride;
    expect_match(
        {activations({2, 9, 5})}, [&](const Vars& v) { return windows(v[0], 3, stride); },
        [&](const Arrays& a) {
          return generate(2 * rows * 15, [&](int64_t i) {
            const int64_t row = i / 15 % rows * stride + i % 15 / 5 - 1;
            return row < 0 || row >= 9 ? 0 : a[0][(i / 15 / rows * 9 + row) * 5 + i % 5];
          });
        });
  }
}

TEST_P(KernelTest, Rope) {
  expect_match(
      {activations({2, 7, 88})},
      [](const Vars& v) {
        return rope(v[0], {{2, 1, 22}, 500, 3});
      },
      [](const Arrays& a) {
        return generate(a[0].size(), [&](size_t i) {
          if (i % 88 >= 66) return a[0][i];
          const double angle = static_cast<double>(3 + i / 88 % 7) *
                               std::pow(500, -static_cast<double>(i % 11) / 11);
          return a[0][i] * std::cos(angle) +
                 (i % 22 < 11 ? -a[0][i + 11] : a[0][i - 11]) * std::sin(angle);
        });
      });
}

TEST_P(KernelTest, RopeAtGivenPositions) {
  const std::vector<int32_t> positions = {-3, 0, 1, 7, 7, 2'000'000'000, 40, 2};
  expect_match(
      {activations({2, 4, 3, 22})},
      [&](const Vars& v) {
        return rope(v[0], {{3, 0, 22}, 500, 9, {}, Tensor::from_ints({2, 4}, positions)});
      },
      [&](const Arrays& a) {
        return generate(a[0].size(), [&](size_t i) {
          const double angle = positions[i / 66] * std::pow(500, -static_cast<double>(i % 11) / 11);
          return a[0][i] * std::cos(angle) +
                 (i % 22 < 11 ? -a[0][i + 11] : a[0][i - 11]) * std::sin(angle);
        });
      });
}

}  // namespace
}  // namespace tapeformer
