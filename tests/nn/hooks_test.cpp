// tests/interop holds an ablation through a hook against PyTorch.

#include "nn/hooks.h"

#include "autograd/gradient_check.h"
#include "autograd/tape.h"
#include "core/random.h"
#include "nn/transformer.h"
#include "tests/support.h"

namespace tapeformer {
namespace {

class Hooked : public ::testing::TestWithParam<bool> {
 protected:
  Hooked() {
    model.parameters().initialize(1);
    shake(model.parameters(), 2);
  }

  Var logits(const Hooks* hooks) const {
    return model({.tokens = {Tensor::from_ints({2, 3}, {1, 2, 3, 4, 5, 6})},
                  .source = {Tensor::from_ints({2, 5}, {1, 2, 3, 4, 5, 6, 7, 8, 9, 0})},
                  .recompute = GetParam(),
                  .hooks = hooks});
  }

  Tensor gradients(const Hooks* hooks) const {
    model.parameters().clear_gradients();
    Tape tape;
    const Var y = logits(hooks);
    tape.backward(y, Random(1).normal(y.shape()));
    return model.parameters().gradients().clone();
  }

  Transformer model{{.family = Family::kEncoderDecoder,
                     .layers = 2,
                     .heads = 2,
                     .width = 12,
                     .ffn_width = 7,
                     .context = 5,
                     .vocab_size = 11}};
};

TEST_P(Hooked, ReadingEverySiteOnceChangesNoBit) {
  std::multimap<std::string, std::string> shapes;
  Hooks hooks;
  hooks.read("*",
             [&](const Site& site, const Var& x) { shapes.emplace(site.name(), x.shape().str()); });
  hooks.edit("*", [](const Site&, const Var&) { return Var(); });
  EXPECT_EQ(largest_difference(gradients(&hooks), gradients(nullptr)), 0);
  for (const auto& [site, shape] : {std::pair("encoder.blocks.0.input", "[2, 5, 12]"),
                                    {"decoder.blocks.1.output", "[2, 3, 12]"},
                                    {"decoder.blocks.1.attention.pattern", "[2, 2, 3, 3]"},
                                    {"decoder.blocks.1.cross_attention.pattern", "[2, 2, 3, 5]"},
                                    {"decoder.blocks.0.attention.heads", "[2, 3, 2, 6]"},
                                    {"decoder.blocks.0.attention.output", "[2, 3, 12]"},
                                    {"encoder.blocks.1.ffn.neurons", "[2, 5, 7]"},
                                    {"encoder.blocks.1.ffn.output", "[2, 5, 12]"}}) {
    ASSERT_EQ(shapes.count(site), 1U) << site;
    EXPECT_EQ(shapes.find(site)->second, shape) << site;
  }
}

TEST_P(Hooked, GradientsFlowThroughEveryReplacement) {
  const Var gain = Var::leaf(Tensor::full({1}, 0.7F));
  std::vector<Var> leaves(model.parameters().all().begin(), model.parameters().all().end());
  leaves.push_back(gain);
  Hooks hooks;
  for (const char* sites : {"*.input", "*.output", "*.heads", "*.neurons"}) {
    hooks.edit(sites, [&](const Site&, const Var& x) { return x + gain * tanh(0.1F * x); });
  }
  EXPECT_LT(gradient_error([&] { return logits(&hooks); }, leaves, {.step = 3e-3F, .samples = 2}),
            1e-2);
}

TEST_P(Hooked, HooksRunInOrderAndAConstantCutsTheGradient) {
  const std::string site = "decoder.blocks.0.ffn.output";
  float seen = 0;
  Hooks hooks;
  hooks.edit(site, [](const Site&, const Var& x) { return Var(Tensor::full(x.shape(), 2)); })
      .edit(site, [](const Site&, const Var& x) { return x + 1; })
      .read(site, [&](const Site& at, const Var& x) {
        seen = mean(x).value().item();
        EXPECT_EQ(std::tuple(at.stack, at.layer, at.part), std::tuple("decoder", 0, "ffn"));
      });
  gradients(&hooks);
  EXPECT_FLOAT_EQ(seen, 3);
  const Tensor cut = model.parameters().find("decoder.blocks.0.ffn.up.weight").var().gradient();
  EXPECT_EQ(largest_difference(cut, Tensor::zeros(cut.shape())), 0);
}

TEST_P(Hooked, AMistakeIsNamed) {
  const auto refusal = [&](const std::string& site) {
    Hooks hooks;
    hooks.edit(site, [](const Site&, const Var& x) { return sum(x); });
    return message_of([&] { logits(&hooks); });
  };
  EXPECT_THAT(refusal("decoder.blocks.2.output"), HasSubstr("no site decoder.blocks.2.output"));
  EXPECT_THAT(refusal("*.pattern"), HasSubstr("can be read, but not replaced"));
  EXPECT_THAT(refusal("decoder.blocks.1.output"),
              HasSubstr("returned the shape [], in place of [2, 3, 12]"));
}

INSTANTIATE_TEST_SUITE_P(Recompute, Hooked, ::testing::Bool());

}  // namespace
}  // namespace tapeformer
