#include <cmath>
#include <numeric>

#include "autograd/tape.h"
#include "core/random.h"
#include "optim/optimizer.h"
#include "tests/core/reference.h"

namespace tapeformer {
namespace {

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
  struct Case {
    OptimizerKind kind;
    Shape shape;
    DType update = DType::kF32;  // the precision of the step, which Muon's products follow
    double tolerance = 1e-5;
  };
  for (const auto& [kind, shape, update, tolerance] : {Case{kAdam, {131, 67}},
                                                       {kAdamW, {131, 67}},
                                                       {kSgd, {131, 67}},
                                                       {kMuon, {13, 37}},
                                                       {kMuon, {37, 13}},
                                                       {kMuon, {38, 14}, DType::kBF16, 1e-2},
                                                       {kMuon, {49, 67}, DType::kInt16, 1e-3}}) {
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
      const Precision of_the_step(update);
      optimizer.step();
      reference.step({gradient.floats().begin(), gradient.floats().end()}, t);
    }
    const Tensor expected =
        Tensor::from_floats(shape, {reference.weights.begin(), reference.weights.end()});
    EXPECT_LT(largest_difference(weight.var().value(), expected), tolerance)
        << static_cast<int>(kind);
  }
}

// Each row follows the published rule in the steps that use it, and rests in the others.
TEST_P(KernelTest, OptimizersSkipTheUnusedRowsOfALazyTable) {
  constexpr int64_t kRows = 5, kColumns = 37;
  for (const OptimizerKind kind : {OptimizerKind::kAdamW, OptimizerKind::kSgd}) {
    Parameters parameters;
    const Parameter table = parameters.declare({.name = "table",
                                                .shape = {kRows, kColumns},
                                                .group = ParameterGroup::kEmbedding,
                                                .parts = {{kRows, {Init::kConstant, 1}}},
                                                .lazy = true});
    parameters.initialize(1);
    const OptimizerConfig config{.name = kind, .lr = 0.1, .eps = 1e-4, .clip_norm = 1e9};
    Optimizer optimizer(parameters, config);
    std::vector references(kRows, ReferenceOptimizer{config, 1, kColumns, Values(kColumns, 1)});
    for (int t = 1; t <= 3; ++t) {
      const std::vector<int32_t> ids = {0, t == 2 ? 1 : 3};
      std::vector<float> gradient = Random(t).normal({2, kColumns}).to_vector();
      std::fill_n(gradient.begin(), kColumns - 1, 0);  // one column is enough to count as used
      Tape tape;
      tape.backward(embedding(table, Tensor::from_ints({2}, ids)),
                    Tensor::from_floats({2, kColumns}, gradient));
      optimizer.step();
      references[0].step({gradient.begin(), gradient.begin() + kColumns}, t);
      references[ids[1]].step({gradient.begin() + kColumns, gradient.end()}, t);
    }
    std::vector<float> expected;
    for (const ReferenceOptimizer& row : references)
      expected.insert(expected.end(), row.weights.begin(), row.weights.end());
    EXPECT_LT(
        largest_difference(table.var().value(), Tensor::from_floats({kRows, kColumns}, expected)),
        1e-5);
  }
}

}  // namespace
}  // namespace tapeformer
