#include <cmath>

#include "core/backend.h"
#include "core/random.h"
#include "nn/block.h"
#include "nn/positions.h"
#include "nn/transformer.h"
#include "tests/support.h"
#include "train/config/config_file.h"

namespace tapeformer {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

ModelConfig small_model(Family family = Family::kDecoder) {
  return {.family = family, .layers = 2, .heads = 2, .width = 16, .context = 8, .vocab_size = 11};
}

// [tokens, vocabulary]
Tensor logits_of(const ModelConfig& config, const std::vector<int32_t>& ids, int32_t prefix = 0) {
  Transformer model(config);
  model.parameters().initialize(1);
  shake(model.parameters(), 2);
  const Sequences tokens{.ids = Tensor::from_ints({1, std::ssize(ids)}, ids),
                         .prefix_lengths = Tensor::from_ints({1}, {prefix})};
  return model({tokens}).value();
}

Tensor row(const Tensor& logits, int64_t index) { return logits.view(index * 11, {11}); }

TEST(KnownValues, LayerNormAndGelu) {
  const Var x(Tensor::from_floats({4}, {2, 4, 6, 8}));
  EXPECT_THAT(norm(x, Var(Tensor::full({4}, 1)), {}).value().to_vector(),
              Pointwise(FloatNear(5e-3F), {-1.34F, -0.45F, 0.45F, 1.34F}));
  const Var points(Tensor::from_floats({5}, {-2, -1, 0, 1, 2}));
  EXPECT_THAT(activation(Activation::kGelu, points).value().to_vector(),
              Pointwise(FloatNear(6e-4F), {-0.046F, -0.159F, 0.0F, 0.841F, 1.954F}));
}

TEST(KnownValues, PublishedModelsAreCountedWithoutBeingBuilt) {
  const int64_t before = backend().pool.reserved_bytes();
  const auto count = [](const std::string& name, std::string_view prefix = "") {
    const fs::path file = fs::path(SOURCE_FOLDER) / "configs/models" / (name + ".yaml");
    return Transformer(load_config(file).model).parameters().count(prefix);
  };
  EXPECT_EQ(count("gpt2-small"), 124'439'808);
  EXPECT_EQ(count("gpt2-small", "decoder.blocks.0."), 7'087'872);
  EXPECT_EQ(count("transformer-base"), 63'082'496);
  EXPECT_EQ(count("bert-base"), 109'514'298);
  EXPECT_EQ(count("t5-small"), 60'506'624);
  EXPECT_EQ(backend().pool.reserved_bytes(), before);
}

TEST(KnownValues, T5Buckets) {
  const auto starts = [](bool bidirectional) {
    std::vector<int> firsts;
    for (int n = bidirectional ? 8 : 16; n < 1000; ++n) {
      if (relative_bucket(-n, bidirectional) != relative_bucket(1 - n, bidirectional))
        firsts.push_back(n);
    }
    return firsts;
  };
  EXPECT_THAT(starts(true), ElementsAre(8, 12, 16, 23, 32, 46, 64, 91));
  EXPECT_THAT(starts(false),
              ElementsAre(16, 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113));
  EXPECT_EQ(relative_bucket(3, true), 19);
  EXPECT_EQ(relative_bucket(3, false), 0);
  EXPECT_EQ(relative_bucket(-1000, false), 31);
}

TEST(Masks, ALaterTokenChangesEarlierOutputsOnlyInAnEncoder) {
  for (const Family family : {Family::kDecoder, Family::kEncoder}) {
    const Tensor before = logits_of(small_model(family), {1, 2, 3, 4}).view(0, {3, 11});
    for (const std::vector<int32_t>& ids : {std::vector{1, 2, 3, 9}, {1, 2, 3, 4, 5}}) {
      const double change =
          largest_difference(before, logits_of(small_model(family), ids).view(0, {3, 11}));
      EXPECT_TRUE(family == Family::kDecoder ? change < 1e-5 : change > 1e-3) << change;
    }
  }
}

// For each of five positions, how many of the tokens can change its output.
std::vector<int> tokens_seen(const ModelConfig& config, int32_t prefix) {
  const Tensor base = logits_of(config, {1, 2, 3, 4, 5}, prefix);
  std::vector<int> seen(5);
  for (int changed = 0; changed < 5; ++changed) {
    std::vector<int32_t> ids = {1, 2, 3, 4, 5};
    ids[changed] = 9;
    const Tensor other = logits_of(config, ids, prefix);
    for (int i = 0; i < 5; ++i)
      seen[i] += largest_difference(row(base, i), row(other, i)) > 0 ? 1 : 0;
  }
  return seen;
}

TEST(Masks, PrefixAndWindow) {
  EXPECT_THAT(tokens_seen(small_model(Family::kPrefix), 2), ElementsAre(2, 2, 3, 4, 5));
  ModelConfig windowed = small_model();
  windowed.window = {2, 3};  // two layers reach 1 + 2 places back
  EXPECT_THAT(tokens_seen(windowed, 0), ElementsAre(1, 2, 3, 4, 4));
}

TEST(Masks, WithoutPositionsAnEncoderCommutesWithPermutation) {
  ModelConfig config = small_model(Family::kEncoder);
  for (const Positions positions : {Positions::kNone, Positions::kLearned, Positions::kSinusoidal,
                                    Positions::kRope, Positions::kRelative}) {
    config.positions = positions;
    const double change = largest_difference(row(logits_of(config, {1, 2, 3, 4}), 0),
                                             row(logits_of(config, {3, 4, 1, 2}), 2));
    EXPECT_TRUE(positions == Positions::kNone ? change < 1e-5 : change > 1e-3) << change;
  }
}

TEST(Block, WithZeroOutputsPreNormIsTheIdentityAndPostNormIsItsTwoNorms) {
  for (const NormPlacement placement : {NormPlacement::kPre, NormPlacement::kPost}) {
    ModelConfig config = small_model();
    config.norm_placement = placement;
    Parameters parameters;
    const Block block(Module(parameters), "b", config);
    parameters.initialize(1);
    shake(parameters, 2);
    for (const char* name : {"b.attention.out.weight", "b.attention.out.bias", "b.ffn.down.weight",
                             "b.ffn.down.bias"}) {
      std::ranges::fill(parameters.find(name).var().value().mutable_floats(), 0);
    }
    const auto through = [&](const Var& h, const std::string& name) {
      return norm(h, parameters.find(name + ".weight"), parameters.find(name + ".bias"));
    };
    const Var x(Random(3).normal({2, 5, 16}));
    const Var expected = placement == NormPlacement::kPre
                             ? x
                             : through(through(x, "b.attention.norm"), "b.ffn.norm");
    EXPECT_EQ(largest_difference(block(Stream(x), {}).value().value(), expected.value()), 0);
  }
}

TEST(Init, EachSchemeDrawsItsDeviations) {
  ModelConfig config{.layers = 2, .width = 128, .vocab_size = 100, .tie_embeddings = false};
  // Of one third of a parameter's rows.
  const auto expect_deviation = [&](const std::string& name, int third, double expected) {
    Transformer model(config);
    model.parameters().initialize(1);
    const Tensor& all = model.parameters().find(name).var().value();
    const Var x(all.view(all.elements() / 3 * third, {all.elements() / 3}));
    EXPECT_NEAR(std::sqrt(mean(x * x).value().item()), expected, 0.08 * expected) << name;
  };
  const std::string qkv = "decoder.blocks.1.attention.qkv.weight";
  const std::string down = "decoder.blocks.1.ffn.down.weight";
  expect_deviation(qkv, 0, 0.02);
  expect_deviation(down, 0, 0.01);
  config.init = InitScheme::kNormal;
  expect_deviation(down, 0, 0.02);
  config.init = InitScheme::kXavier;
  expect_deviation(qkv, 2, std::sqrt(2.0 / 256));
  expect_deviation(down, 0, std::sqrt(2.0 / 640));
  expect_deviation("embedding.weight", 0, 1);
  config.init = InitScheme::kFanIn;
  config.tie_embeddings = true;
  expect_deviation(down, 0, std::sqrt(1.0 / 512 / 3));
  expect_deviation("embedding.weight", 0, std::sqrt(1.0 / 128));
  // DeepNorm's beta at six layers scales V and the FFN, and not K or the biases.
  config.norm_placement = NormPlacement::kDeepNorm;
  config.layers = 6;
  const double drawn = std::sqrt(1.0 / 128 / 3);
  expect_deviation(qkv, 1, drawn);
  expect_deviation(qkv, 2, 0.37992 * drawn);
  expect_deviation("decoder.blocks.1.ffn.up.bias", 0, drawn);
  config.family = Family::kEncoderDecoder;
  expect_deviation("encoder.blocks.1.ffn.up.weight", 0, 0.49699 * drawn);
  expect_deviation("decoder.blocks.1.cross_attention.key_value.weight", 2, 0.34329 * drawn);
}

}  // namespace
}  // namespace tapeformer
