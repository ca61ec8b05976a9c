#include "nn/promises.h"

#include "core/random.h"
#include "nn/block.h"
#include "tests/support.h"

namespace tapeformer {
namespace {

// A false alarm would stop a sound run. Large weights make these models magnify their rounding.
TEST(Promises, TheStandardBlockKeepsThemInAnyShapeAndHoweverUnstable) {
  for (uint64_t seed = 0; seed < 32; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    ModelConfig config{.family = static_cast<Family>(seed % 4),
                       .layers = 1 + random.below(6),
                       .heads = 2,
                       .width = 16,
                       .context = 1 + random.below(20),
                       .vocab_size = 1 + random.below(30),
                       .norm_placement = static_cast<NormPlacement>(random.below(10)),
                       .experts = 1 + random.below(3),
                       .positions = static_cast<Positions>(random.below(5)),
                       .window = {random.below(4), 0}};
    if (!config.normalises_stream()) config.residual = static_cast<ResidualKind>(random.below(5));
    Transformer model(config);
    model.parameters().initialize(seed);
    const bool is_stable = seed % 8 < 4;
    shake(model.parameters(), seed, is_stable ? 0.1F : 3);
    EXPECT_NO_THROW(check_causal(model, seed));
    EXPECT_NO_THROW(check_padding_is_hidden(model, true, seed));
    EXPECT_EQ(model.can_use_cache(), config.family != Family::kEncoder);
    if (is_stable && config.context >= 6) {
      EXPECT_EQ(model.can_pad_left(), model.can_use_cache());
    }
  }
}

// Adds to each token the sum of those so far, which it keeps as a state of fixed size.
template <bool kMasksPadding>
struct Summing : Module {
  Summing(const Module& parent, std::string_view name, const ModelConfig& /*config*/)
      : Module(parent, name) {}

  Var operator()(const Var& x, const Pass& pass) const {
    const int64_t length = x.shape()[1];
    Var sums = cumsum(kMasksPadding ? x * token_mask(pass, x.shape()[0], length) : x, 1);
    if (pass.cache == nullptr) return x + sums;
    Tensor& total = pass.cache->state(name());
    if (total) sums = sums + Var(total);
    total = slice(sums, 1, length - 1, length).value();
    return x + sums;
  }
};

TEST(Promises, ARecurrentBlockIsPaddedOnTheLeftOnlyIfThatChangesNothing) {
  register_block<Summing<true>>("masked_sum", {.cache = true});
  register_block<Summing<false>>("plain_sum", {.cache = true});
  for (const std::string block : {"masked_sum", "plain_sum"}) {
    Transformer model({.layers = 2, .heads = 1, .width = 8, .vocab_size = 9, .block = block});
    model.parameters().initialize(1);
    EXPECT_TRUE(model.can_use_cache());
    EXPECT_EQ(model.can_pad_left(), block == "masked_sum");
  }
}

// These models have no weights, so only a narrow copy can have been run.
TEST(Promises, ALargeModelsFirstTokenWaitsForNoPassOverItsWeights) {
  for (const Family family : {Family::kDecoder, Family::kEncoderDecoder}) {
    const Transformer model({.family = family,
                             .layers = 12,
                             .heads = 12,
                             .kv_heads = 4,
                             .width = 768,
                             .context = 1024,
                             .vocab_size = 50'000,
                             .positions = Positions::kRope});
    EXPECT_TRUE(model.can_use_cache());
    EXPECT_TRUE(model.can_pad_left());
  }
}

}  // namespace
}  // namespace tapeformer
