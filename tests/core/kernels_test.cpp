// Sizes are odd, so that every kernel meets a partial vector, and some are large enough to thread.

#include <cmath>
#include <numbers>
#include <numeric>

#include "autograd/tape.h"
#include "core/random.h"
#include "optim/optimizer.h"
#include "tests/core/reference.h"
#include "tests/support.h"

namespace tapeformer {
namespace {

Values generate(size_t count, const std::function<double(size_t)>& element) {
  Values values(count);
  for (size_t i = 0; i < count; ++i) values[i] = element(i);
  return values;
}

double total(size_t count, const std::function<double(size_t)>& term) {
  double sum = 0;
  for (size_t i = 0; i < count; ++i) sum += term(i);
  return sum;
}

TEST_P(KernelTest, Bf16RoundsToNearestEven) {
  const Tensor exact = Tensor::from_floats({5}, {1 + 0x1p-8F, 1 + 0x3p-8F, 1 + 0x1p-8F + 0x1p-20F,
                                                 -INFINITY, std::bit_cast<float>(~0U)});
  EXPECT_THAT(exact.to(DType::kBF16).to_vector(),
              ElementsAre(1, 1 + 0x1p-6F, 1 + 0x1p-7F, -INFINITY, ::testing::IsNan()));
}

TEST_P(KernelTest, Linear) {
  // Between them: one row, and each of the three sides as the longest and longer than a block.
  for (const Shape& sizes :
       {Shape{1, 5, 3}, {13, 19, 7}, {401, 23, 37}, {15, 531, 97}, {17, 33, 803}}) {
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
  for (const NormKind kind : {NormKind::kLayerNorm, NormKind::kRmsNorm}) {
    for (const float alpha : {1.0F, 1.5F}) {
      const NormOptions options{kind, 1e-5F, alpha, dtype()};
      expect_match(
          {weights({173, 37}), activations({173, 37}), weights({37}), weights({37})},
          [&](const Vars& v) {
            const SumAndNorm fused = add_norm(v[0], v[1], v[2], v[3], options);
            return fused.sum + fused.normalised + norm(v[1], v[3], {}, options);
          },
          [&](const Arrays& a) {
            const Values sum =
                generate(a[0].size(), [&](size_t i) { return alpha * a[0][i] + a[1][i]; });
            const Values first = normalised(sum, 37, kind);
            const Values second = normalised(a[1], 37, kind);
            return generate(sum.size(), [&](size_t i) {
              return sum[i] + first[i] * a[2][i % 37] + (1 + second[i]) * a[3][i % 37];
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
  if (kind == Activation::kGelu) return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
  if (kind == Activation::kSwiGlu) return x / (1 + std::exp(-x));
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

constexpr std::array kActivations = {Activation::kRelu,     Activation::kGelu,
                                     Activation::kGeluTanh, Activation::kReluSquared,
                                     Activation::kSwiGlu,   Activation::kGeGlu};

TEST_P(KernelTest, Activations) {
  for (const Activation kind : kActivations) {
    const size_t width = is_gated(kind) ? 37 : 74;
    // An unrounded bias, so that no sum lands exactly on ReLU's corner.
    expect_match(
        {activations({171, 74}), Var::leaf(Random(5).normal({74}))},
        [&](const Vars& v) { return activation(kind, v[0], v[1]); },
        [&](const Arrays& a) {
          return generate(171 * width, [&](size_t i) {
            const auto in = [&](size_t column) {
              return a[0][i / width * 74 + column] + a[1][column];
            };
            return activate(kind, in(i % width)) * (is_gated(kind) ? in(i % width + width) : 1);
          });
        });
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

struct AttentionCase {
  int64_t queries, keys;
  AttentionOptions options;
  bool biased = false;

  bool sees(int64_t sequence, int64_t position, int64_t key) const {
    const AttentionMask& mask = options.mask;
    const bool in_prefix = mask.prefix_lengths && key < mask.prefix_lengths.ints()[sequence];
    return (!mask.causal || key <= position || in_prefix) &&
           (!mask.key_lengths || key < mask.key_lengths.ints()[sequence]) &&
           (mask.window == 0 || std::abs(position - key) < mask.window);
  }

  // The textbook form, with the whole row of scores.
  Values reference(const Values& q, const Values& kv, const Values& bias) const {
    const Heads& heads = options.heads;
    const int64_t q_width = std::ssize(q) / (2 * queries);
    const int64_t kv_width = std::ssize(kv) / (2 * keys);
    Values out;
    for (int64_t row = 0; row < 2 * queries * heads.queries; ++row) {
      const int64_t head = row % heads.queries;
      const int64_t sequence = row / heads.queries / queries;
      const int64_t position = options.mask.first_query + row / heads.queries % queries;
      const double* query = &q[row / heads.queries * q_width + head * heads.size];
      Values mixed(heads.size);
      double sum = 0;
      for (int64_t j = 0; j < keys; ++j) {
        if (!sees(sequence, position, j)) continue;
        const double* key = &kv[(sequence * keys + j + 1) * kv_width - 2 * heads.key_width() +
                                head / (heads.queries / heads.keys) * heads.size];
        const double weight =
            std::exp(options.scale * std::inner_product(query, query + heads.size, key, 0.0) +
                     (biased ? bias[(keys - 1 + position - j) * heads.queries + head] : 0));
        sum += weight;
        for (int64_t i = 0; i < heads.size; ++i) mixed[i] += weight * key[heads.key_width() + i];
      }
      for (const double value : mixed) out.push_back(sum > 0 ? value / sum : 0);
    }
    return out;
  }
};

TEST_P(KernelTest, Attention) {
  const auto two = [](int32_t a, int32_t b) { return Tensor::from_ints({2}, {a, b}); };
  const std::vector<AttentionCase> cases = {
      {1, 1, {{1, 1, 1}, 1, {.causal = true}}},
      {107, 107, {{2, 2, 5}, 0.4F, {.causal = true}}},
      {37, 37, {{4, 2, 19}, 0.2F, {.key_lengths = two(37, 20)}}, true},
      {37, 37, {{2, 1, 32}, 0.2F, {true, two(21, 2), two(30, 37)}}, true},
      {71, 71, {{1, 1, 8}, 0.3F, {.causal = true, .key_lengths = two(71, 9), .window = 6}}},
      {41, 41, {{1, 1, 3}, 0.5F, {.window = 4}}},
      {5, 103, {{2, 2, 7}, 0.4F, {.key_lengths = two(0, 101)}}},  // across; one sees no key
      {3, 40, {{2, 1, 7}, 0.4F, {.causal = true, .first_query = 33}}, true}};  // from a cache
  for (const AttentionCase& c : cases) {
    SCOPED_TRACE(c.queries);
    const Heads& heads = c.options.heads;
    const bool packed = c.queries == c.keys;
    Vars inputs = {activations({2, c.queries, heads.packed_width()})};
    if (!packed) inputs.push_back(activations({2, c.keys, 2 * heads.key_width()}));
    if (c.biased) inputs.push_back(weights({2 * c.keys - 1, heads.queries}));
    expect_match(
        inputs,
        [&](const Vars& v) {
          return attention(v[0], v[packed ? 0 : 1], c.options, c.biased ? v.back() : Var());
        },
        [&](const Arrays& a) { return c.reference(a[0], a[packed ? 0 : 1], a.back()); });
  }
}

// The published update rules, one weight at a time.
struct ReferenceOptimizer {
  OptimizerConfig config;
  size_t rows, columns;
  Values weights, first = Values(weights.size()), second = first;

  Values product(const Values& a, const Values& b, size_t n, bool transpose_b) const {
    const size_t k = b.size() / n;
    return generate(a.size() / k * n, [&](size_t i) {
      return total(k, [&](size_t j) {
        return a[i / n * k + j] * b[transpose_b ? i % n * k + j : j * n + i % n];
      });
    });
  }

  Values orthogonalised(Values x) const {
    const double norm = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
    for (double& value : x) value /= norm;
    for (int i = 0; i < 5; ++i) {
      const Values gram = product(x, x, rows, true);
      const Values once = product(gram, x, columns, false);
      const Values twice = product(gram, once, columns, false);
      x = generate(x.size(),
                   [&](size_t j) { return 3.4445 * x[j] - 4.7750 * once[j] + 2.0315 * twice[j]; });
    }
    const double gain =
        std::sqrt(std::max(1.0, static_cast<double>(rows) / static_cast<double>(columns)));
    for (double& value : x) value *= gain;
    return x;
  }

  void step(const Values& gradient, int t) {
    using enum OptimizerKind;
    const double norm =
        std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0));
    const bool decoupled = config.name == kAdamW || config.name == kMuon;
    const double m = config.momentum;
    Values direction = generate(weights.size(), [&](size_t i) {
      const double g = gradient[i] * std::min(1.0, config.clip_norm / norm) +
                       (decoupled ? 0 : config.weight_decay * weights[i]);
      if (config.name == kSgd) return first[i] = m * first[i] + g;
      if (config.name == kMuon) return (1 - m) * g + m * (first[i] = m * first[i] + (1 - m) * g);
      const auto [b1, b2] = config.betas;
      first[i] = b1 * first[i] + (1 - b1) * g;
      second[i] = b2 * second[i] + (1 - b2) * g * g;
      return first[i] / (1 - std::pow(b1, t)) /
             (std::sqrt(second[i] / (1 - std::pow(b2, t))) + config.eps);
    });
    if (config.name == kMuon) direction = orthogonalised(direction);
    for (size_t i = 0; i < weights.size(); ++i) {
      weights[i] -= config.lr * (direction[i] + (decoupled ? config.weight_decay * weights[i] : 0));
    }
  }
};

TEST_P(KernelTest, Optimizers) {
  using enum OptimizerKind;
  for (const auto& [kind, shape] : {std::pair(kAdam, Shape{131, 67}),
                                    {kAdamW, {131, 67}},
                                    {kSgd, {131, 67}},
                                    {kMuon, {13, 37}},
                                    {kMuon, {37, 13}}}) {
    Parameters parameters;
    const Parameter weight =
        parameters.declare({"w", shape, ParameterGroup::kMatrix, {{shape[0], {Init::kNormal, 1}}}});
    parameters.initialize(1);
    const OptimizerConfig config{.name = kind, .lr = 0.1, .eps = 1e-4, .clip_norm = 20};
    Optimizer optimizer(parameters, config);
    const std::vector<float> start = weight.var().value().to_vector();
    ReferenceOptimizer reference{config,
                                 static_cast<size_t>(shape[0]),
                                 static_cast<size_t>(shape[1]),
                                 {start.begin(), start.end()}};
    const Precision precision(dtype());
    const Var probe(Random(0).normal({1, shape[1]}));
    for (int t = 1; t <= 3; ++t) {
      // A product in between makes the bf16 copy, which each update must then keep current.
      EXPECT_EQ(largest_difference(linear(probe, weight).value(),
                                   linear(probe, Var(weight.var().value().clone())).value()),
                0);
      const Tensor gradient = Random(t).normal(shape, t == 2 ? 0.1F : 1);
      Tape tape;
      tape.backward(sum(weight * Var(gradient)));
      optimizer.step();
      reference.step({gradient.floats().begin(), gradient.floats().end()}, t);
    }
    const Tensor expected =
        Tensor::from_floats(shape, {reference.weights.begin(), reference.weights.end()});
    EXPECT_LT(largest_difference(weight.var().value(), expected), 1e-5) << static_cast<int>(kind);
  }
}

}  // namespace
}  // namespace tapeformer
