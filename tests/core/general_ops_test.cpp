// The ops that no built-in layer uses, against double precision.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "autograd/ops/attention_detail.h"
#include "tests/core/reference.h"

namespace tapeformer {
namespace {

Var constant_row(const std::vector<float>& values) {
  return Var(Tensor::from_floats({std::ssize(values)}, values));
}

std::vector<int32_t> ints_in(const Var& x) {
  return {x.value().ints().begin(), x.value().ints().end()};
}

TEST_P(KernelTest, RootsAndLogisticFunctions) {
  expect_match(
      {activations({7, 37})},
      [](const Vars& v) { return sqrt(softplus(v[0])) + silu(v[0]) * log_sigmoid(v[0]); },
      [](const Arrays& a) {
        return generate(a[0].size(), [&](size_t i) {
          const double x = a[0][i], gate = 1 / (1 + std::exp(-x));
          return std::sqrt(std::log1p(std::exp(x))) + x * gate * std::log(gate);
        });
      });
}

TEST_P(KernelTest, LogSoftmax) {
  expect_match(
      {activations({5, 37})}, [](const Vars& v) { return log_softmax(v[0]); },
      [](const Arrays& a) {
        return generate(a[0].size(), [&](size_t i) {
          return a[0][i] -
                 std::log(total(37, [&](size_t j) { return std::exp(a[0][i / 37 * 37 + j]); }));
        });
      });
}

TEST_P(KernelTest, LogarithmsStayFiniteAtTheExtremes) {
  constexpr float kMost = std::numeric_limits<float>::max();
  EXPECT_THAT(log_softmax(constant_row({kMost, -kMost, 0, -INFINITY})).value().to_vector(),
              ElementsAre(0, -kMost, -kMost, -INFINITY));
  EXPECT_THAT(log_sigmoid(constant_row({kMost, -kMost, -200})).value().to_vector(),
              ElementsAre(0, -kMost, -200));
}

TEST_P(KernelTest, ComparisonsAndChoices) {
  using enum Comparison;
  const Var x = cast(constant_row({1, 2, 3, NAN}), dtype()), two = constant_row({2});
  EXPECT_THAT(ints_in(compare(x, kLess, two)), ElementsAre(1, 0, 0, 0));
  EXPECT_THAT(ints_in(compare(x, kLessOrEqual, two)), ElementsAre(1, 1, 0, 0));
  EXPECT_THAT(ints_in(compare(x, kGreater, two)), ElementsAre(0, 0, 1, 0));
  EXPECT_THAT(ints_in(compare(x, kGreaterOrEqual, two)), ElementsAre(0, 1, 1, 0));
  EXPECT_THAT(ints_in(compare(x, kEqual, two)), ElementsAre(0, 1, 0, 0));
  EXPECT_THAT(ints_in(compare(x, kNotEqual, two)), ElementsAre(1, 0, 1, 1));
  EXPECT_THAT(where(compare(x, kEqual, x), x, constant_row({-INFINITY})).value().to_vector(),
              ElementsAre(1, 2, 3, -INFINITY));
  for (const Var& y : {maximum(x, two), maximum(two, x), minimum(two, x), clamp(x, 0, 1)})
    EXPECT_TRUE(std::isnan(y.value().to_vector()[3]));

  expect_match(
      {activations({3, 5, 19}), activations({5, 1})},
      [](const Vars& v) {
        return where(compare(v[0], kLess, -v[1] / 3), v[1], clamp(v[0], -0.3F, 0.7F));
      },
      [](const Arrays& a) {
        return generate(a[0].size(), [&](size_t i) {
          const double other = a[1][i / 19 % 5];
          return a[0][i] < -other / 3 ? other : std::clamp(a[0][i], -0.3, 0.7);
        });
      });
}

TEST_P(KernelTest, IntegersKeepTheirValuesThroughLayoutOps) {
  const Var x(
      Tensor::from_ints({2, 2}, {1, -1, INT32_MAX, -4'194'305}));  // as f32: a denormal, NaNs
  EXPECT_THAT(ints_in(slice(concat({transpose(x), x}, 0), 0, 0, 3)),
              ElementsAre(1, INT32_MAX, -1, -4'194'305, 1, -1));
  EXPECT_THAT(ints_in(cast(constant_row({2.9F, -2.9F, NAN}), DType::kI32)), ElementsAre(2, -2, 0));
}

TEST_P(KernelTest, CumsumAndGather) {
  const std::vector<int32_t> picks = {4, 0, 2, 4, 4, 1, 0, 3, 3, 0, 3, 2};
  expect_match(
      {activations({2, 5, 3})},
      [&](const Vars& v) {
        return gather(cumsum(v[0], 1), Tensor::from_ints({2, 2, 3}, picks), 1);
      },
      [&](const Arrays& a) {
        return generate(picks.size(), [&](size_t i) {
          return total(picks[i] + 1, [&](size_t j) { return a[0][(i / 6 * 5 + j) * 3 + i % 3]; });
        });
      });
}

TEST_P(KernelTest, TopK) {
  EXPECT_THAT(ints_in(top_k(constant_row({1, -INFINITY, 3, NAN, 1, -INFINITY}), 6).indices),
              ElementsAre(3, 2, 0, 4, 1, 5));
  for (const int64_t width : {37, 2503}) {
    const Var x = activations({3, width});
    const std::vector<float> values = x.value().to_vector();
    std::vector<int64_t> best;  // found once, since bf16 has ties that a small step would break
    for (int64_t row = 0; row < 3; ++row) {
      std::vector<int64_t> order(width);
      std::iota(order.begin(), order.end(), row * width);
      std::ranges::stable_sort(order, {}, [&](int64_t i) { return -values[i]; });
      best.insert(best.end(), order.begin(), order.begin() + 4);
    }
    expect_match(
        {x}, [](const Vars& v) { return top_k(v[0], 4).values; },
        [&](const Arrays& a) {
          return generate(best.size(), [&](size_t i) { return a[0][best[i]]; });
        });
  }
}

// 2 sequences, 3 queries after 2 cached keys, and 4 heads of size 6 that share 2 key heads.
// bias(sequence, head, query, key) is -infinity for a key that is hidden.
Values general_attention_reference(
    const Arrays& a, const std::function<double(size_t, size_t, size_t, size_t)>& bias) {
  const size_t size = a[2].size() / 20;
  return generate(24 * size, [&](size_t i) {
    const size_t row = i / size, sequence = row / 12, head = row % 4;
    const auto key_row = [&](size_t key) { return (sequence * 5 + key) * 2 + head / 2; };
    const Values weights = generate(5, [&](size_t key) {
      const double dot =
          total(6, [&](size_t j) { return a[0][row * 6 + j] * a[1][key_row(key) * 6 + j]; });
      return std::exp(dot / 4 + bias(sequence, head, row / 4 % 3, key));
    });
    const double sum = total(5, [&](size_t key) { return weights[key]; });
    return total(5, [&](size_t key) {
      return sum == 0 ? 0 : weights[key] / sum * a[2][key_row(key) * size + i % size];
    });
  });
}

TEST_P(KernelTest, AttentionWithAnyMask) {
  const AttentionMask range{
      .causal = true, .window = 4, .first_query = 2, .key_starts = Tensor::from_ints({2}, {0, 3})};
  const auto in_range = [](size_t sequence, size_t query, size_t key) {
    return key <= query + 2 && query + 2 < key + 4 && key >= 3 * sequence;
  };
  const std::vector<int32_t> allowed = {1, 0, 1, 1, 1, 0, 0, 0, 0, 0, 0, 1, 0, 1, 1};
  for (const int64_t size : {4, 6, 9}) {  // of the values
    const Vars inputs = {activations({2, 3, 4, 6}), activations({2, 5, 2, 6}),
                         activations({2, 5, 2, size})};
    for (const Var& mask : {Var(), Var(Tensor::from_ints({3, 5}, allowed))}) {
      expect_match(
          inputs,
          [&](const Vars& v) {
            return attention(v[0], v[1], v[2], {0.25F, range, mask});
          },
          [&](const Arrays& a) {
            return general_attention_reference(
                a, [&](size_t sequence, size_t, size_t query, size_t key) {
                  const bool seen =
                      in_range(sequence, query, key) && (!mask || allowed[query * 5 + key] == 1);
                  return seen ? 0 : -INFINITY;
                });
          });
    }
  }
  expect_match(
      {activations({2, 3, 4, 6}), activations({2, 5, 2, 6}), activations({2, 5, 2, 6}),
       activations({4, 1, 5})},
      [&](const Vars& v) {
        return attention(v[0], v[1], v[2], {0.25F, range, v[3]});
      },
      [&](const Arrays& a) {
        return general_attention_reference(
            a, [&](size_t sequence, size_t head, size_t query, size_t key) {
              return in_range(sequence, query, key) ? a[3][head * 5 + key] : -INFINITY;
            });
      });
}

TEST_P(KernelTest, AttentionsDetailIsTheSameWithAndWithoutTheFusedKernel) {
  const Var q = weights({2, 5, 4, 6}), k = weights({2, 5, 2, 6});
  const AttentionMask range{true, Tensor::from_ints({2}, {3, 0}), Tensor::from_ints({2}, {5, 4})};
  const auto fused = attention_detail(q, k, k, {0.3F, range}, DetailLevel::kProbabilities);
  const auto general =
      attention_detail(q, k, k, {0.3F, range, constant_row({0})}, DetailLevel::kProbabilities);
  using Detail = kernel::AttentionDetail;
  for (const auto part : {&Detail::largest_scores, &Detail::entropies, &Detail::probabilities}) {
    EXPECT_EQ((general.*part).shape(), (fused.*part).shape());
    EXPECT_THAT((general.*part).to_vector(),
                ::testing::Pointwise(::testing::FloatNear(1e-5F), (fused.*part).to_vector()));
  }
}

}  // namespace
}  // namespace tapeformer
