// The residual streams that mix, and mixtures of experts. tests/interop holds them against PyTorch.

#include "autograd/ops/mixing.h"
#include "autograd/tape.h"
#include "core/random.h"
#include "nn/experts.h"
#include "nn/transformer.h"
#include "tests/support.h"

namespace tapeformer {
namespace {

ModelConfig with_residual(ResidualKind kind) {
  return {.layers = 5,
          .heads = 2,
          .width = 16,
          .context = 6,
          .vocab_size = 11,
          .norm_eps = 1e-12,
          .residual = kind,
          .init = InitScheme::kFanIn};
}

Tensor logits_at_init(const ModelConfig& config) {
  Transformer model(config);
  model.parameters().initialize(1);
  return model({{Tensor::from_ints({1, 6}, {3, 1, 4, 1, 5, 9})}}).value();
}

TEST(Connections, EachEqualsPreNormAtInit) {
  const Tensor plain = logits_at_init(with_residual(ResidualKind::kAdd));
  EXPECT_LT(
      largest_difference(logits_at_init(with_residual(ResidualKind::kHyperConnections)), plain),
      1e-5);
  EXPECT_LT(largest_difference(logits_at_init(with_residual(ResidualKind::kPlainHyperConnections)),
                               plain),
            1e-5);
  ModelConfig config = with_residual(ResidualKind::kAttention);
  for (const int64_t size : {1, 2, 3}) {
    config.residual_block_size = size;
    EXPECT_LT(largest_difference(logits_at_init(config), plain), 1e-5) << size;
  }
}

// The op's matrices are the paper's transposed.
void expect_balanced(const Var& matrices) {
  const Var h = reshape(matrices, {matrices.value().rows(), 4, 4});
  const Tensor ones = Tensor::full({h.shape()[0], 4}, 1);
  EXPECT_LT(largest_difference(sum(h, 1).value(), ones), 1e-5);
  EXPECT_LT(largest_difference(sum(h, 2).value(), ones), 0.05);
}

TEST(Connections, MixingMatricesAreDoublyStochastic) {
  struct Watcher : Recorder {
    void record(const Op& op, const std::vector<Var>& outputs) override {
      if (op.name == "sinkhorn") matrices.push_back(outputs[0]);
    }
    std::vector<Var> matrices;
  } watcher;
  logits_at_init(with_residual(ResidualKind::kHyperConnections));
  ASSERT_EQ(watcher.matrices.size(), 10U);
  expect_balanced(concat(watcher.matrices, 0));
  expect_balanced(sinkhorn(Var(Random(1).normal({100, 16})), 20));
  // Far past where an exponential overflows, they still sum to 1.
  const Var extreme = sinkhorn(Var(Random(2).normal({100, 16}, 500)), 20);
  EXPECT_NEAR(mean(extreme).value().item(), 0.25, 1e-5);
}

TEST(Experts, OneEqualsTheDenseFfn) {
  const ModelConfig config{.width = 12};
  Parameters parameters;
  const Experts one(Module(parameters), "one", config);
  const FeedForward dense(Module(parameters), "dense", config);
  parameters.initialize(1);
  shake(parameters, 2);
  for (const std::string name : {"up.weight", "up.bias", "down.weight", "down.bias"}) {
    std::ranges::copy(
        parameters.find("dense." + name).var().value().floats(),
        parameters.find("one.experts.0." + name).var().value().mutable_floats().begin());
  }
  const Var x(Random(3).normal({3, 7, 12}));
  EXPECT_LT(largest_difference(one(x, {}).value(), dense(x).value()), 1e-6);
}

TEST(Experts, OneThatGetsNoTokenHasAZeroGradientAndAnEvenLoadCostsOneHundredth) {
  Parameters parameters;
  const Experts experts(Module(parameters), "ffn", {.width = 12, .experts = 4});
  parameters.initialize(1);
  const Var x(Random(3).normal({3, 7, 12}));
  const auto step = [&] {
    parameters.clear_gradients();
    AuxiliaryLosses losses{1};
    Tape tape;
    tape.backward(sum(experts(x, {.auxiliary = &losses})));
    return losses.totals.at("balance_loss");
  };
  const auto gradient_size = [&](const std::string& name) {
    const Tensor gradient = parameters.find(name).var().gradient();
    return largest_difference(gradient, Tensor::zeros(gradient.shape()));
  };
  step();
  EXPECT_GT(gradient_size("ffn.experts.3.up.weight"), 0);
  // With equal probabilities, the ties go to the first two.
  std::ranges::fill(parameters.find("ffn.router.weight").var().value().mutable_floats(), 0);
  EXPECT_NEAR(step(), 3 * 0.01, 1e-7);
  for (const std::string name : {"up.weight", "up.bias", "down.weight", "down.bias"}) {
    EXPECT_GT(gradient_size("ffn.experts.1." + name), 0);
    EXPECT_EQ(gradient_size("ffn.experts.3." + name), 0);
  }
}

}  // namespace
}  // namespace tapeformer
