#include <cmath>

#include "autograd/ops.h"
#include "nn/generation.h"
#include "tests/support.h"

namespace tapeformer {
namespace {

using Tokens = std::vector<int32_t>;

std::vector<double> shares_of(const SamplingOptions& options) {
  constexpr int kDraws = 8000;
  const std::array logits = {std::log(0.2F), std::log(0.5F), -INFINITY, std::log(0.3F)};
  Random random(1);
  std::vector<double> shares(logits.size());
  for (int i = 0; i < kDraws; ++i) shares[sample_token(logits, options, random)] += 1.0 / kDraws;
  return shares;
}

TEST(Sampling, DrawsFromTheDistributionThatTheOptionsLeave) {
  const auto near = [](const std::vector<double>& expected) {
    return ::testing::Pointwise(::testing::DoubleNear(0.02), expected);
  };
  EXPECT_THAT(shares_of({}), near({0.2, 0.5, 0, 0.3}));
  EXPECT_THAT(shares_of({.temperature = 0}), near({0, 1, 0, 0}));
  EXPECT_THAT(shares_of({.temperature = 0.5}), near({4.0 / 38, 25.0 / 38, 0, 9.0 / 38}));
  EXPECT_THAT(shares_of({.top_k = 2}), near({0, 0.625, 0, 0.375}));
  EXPECT_THAT(shares_of({.top_p = 0.6}), near({0, 0.625, 0, 0.375}));
  EXPECT_THAT(shares_of({.top_p = 0}), near({0, 1, 0, 0}));
}

std::unique_ptr<Transformer> make_model(Family family, uint64_t seed = 1) {
  auto model = std::make_unique<Transformer>(ModelConfig{
      .family = family, .layers = 2, .heads = 2, .width = 16, .context = 6, .vocab_size = 4});
  model->parameters().initialize(seed);
  shake(model->parameters(), seed, 0.3F);
  return model;
}

TEST(Generator, MatchesAFullPassUpToAndPastTheContext) {
  const auto model = make_model(Family::kDecoder);
  Tokens tokens = {1, 2};
  Generator generator(*model, {tokens});
  Random random(1);
  while (tokens.size() < 15) {
    const int64_t count = std::min<int64_t>(6, std::ssize(tokens));
    const Tensor full =
        (*model)({{Tensor::from_ints({1, count}, {tokens.end() - count, tokens.end()})}}).value();
    const std::span<const float> cached = generator.logits();
    EXPECT_LT(largest_difference(full.view(4 * (count - 1), {4}),
                                 Tensor::from_floats({4}, {cached.begin(), cached.end()})),
              1e-5);
    generator.append(tokens.emplace_back(random.below(4)));
  }
}

// Tries every continuation of up to three tokens that ends in token 0.
Tokens exhaustive_search(const Transformer& model, const Prompt& prompt) {
  std::pair<double, Tokens> best = {-INFINITY, {}};
  std::vector<Tokens> answers = {{}};
  for (int32_t a = 1; a < 4; ++a) answers.insert(answers.end(), {{a}, {a, 1}, {a, 2}, {a, 3}});
  for (const Tokens& answer : answers) {
    Generator generator(model, prompt);
    double total = 0;
    for (size_t i = 0; i <= answer.size(); ++i) {
      const int32_t token = i < answer.size() ? answer[i] : 0;
      const std::span<const float> logits = generator.logits();
      const Var row(Tensor::from_floats({4}, {logits.begin(), logits.end()}));
      total += std::log(softmax(row).value().floats()[token]);
      generator.append(token);
    }
    best = std::max(best, {total / static_cast<double>(answer.size() + 1), answer});
  }
  return best.second;
}

TEST(BeamSearch, AWideBeamFindsWhatExhaustiveSearchDoes) {
  for (const Family family : {Family::kEncoderDecoder, Family::kDecoder, Family::kPrefix}) {
    for (uint64_t seed = 1; seed <= 4; ++seed) {
      const auto model = make_model(family, seed);
      const std::vector<Prompt> prompts = {{{1, 2}, {3, 1, 2}}, {{3, 3}, {2, 2, 0}}};
      EXPECT_THAT(beam_search(*model, prompts, {64, 0, 3}),
                  ElementsAre(exhaustive_search(*model, prompts[0]),
                              exhaustive_search(*model, prompts[1])));
    }
  }
}

TEST(BeamSearch, ALoopStopsAtTheContextWhateverItsNeighbours) {
  const auto model = make_model(Family::kEncoderDecoder);
  const std::vector<Prompt> prompts = {{{1}, {3, 1}}, {{1}, {2, 0}}, {{1}, {1, 1}}};
  const BeamOptions never_ends{2, -1, 100};
  const std::vector<Tokens> together = beam_search(*model, prompts, never_ends);
  for (size_t i = 0; i < prompts.size(); ++i) {
    EXPECT_EQ(together[i].size(), 6U);
    EXPECT_EQ(together[i], beam_search(*model, std::span(&prompts[i], 1), never_ends)[0]);
  }
}

}  // namespace
}  // namespace tapeformer
