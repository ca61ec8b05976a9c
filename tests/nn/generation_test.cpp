#include <cmath>
#include <numeric>

#include "autograd/ops.h"
#include "nn/block.h"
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

std::vector<Tokens> answers_to(const Transformer& model, std::span<const Prompt> prompts,
                               const GenerationOptions& options) {
  std::vector<Tokens> ids;
  for (Continuation& answer : generate(model, prompts, options))
    ids.push_back(std::move(answer.ids));
  return ids;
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
  EXPECT_THAT(shares_of({.temperature = 1e30, .top_p = 0.5}), near({0, 0.5, 0, 0.5}));
}

// The textbook form, which sorts the vocabulary.
int32_t sample_by_sorting(const std::vector<float>& logits, const SamplingOptions& options,
                          double draw) {
  Tokens ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, std::greater(), [&](int32_t id) { return logits[id]; });
  if (options.top_k > 0) ids.resize(std::min(options.top_k, std::ssize(ids)));
  std::vector<double> totals;
  for (const int32_t id : ids) {
    totals.push_back((totals.empty() ? 0 : totals.back()) +
                     std::exp((logits[id] - logits[ids[0]]) / options.temperature));
  }
  const double kept = *std::ranges::lower_bound(totals, options.top_p * totals.back());
  return ids[std::ranges::upper_bound(totals, draw * kept) - totals.begin()];
}

TEST(Sampling, ChoosesTheTokenThatSortingWould) {
  Random random(2);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<float> logits =
        random.normal({1 + random.below(300)}, static_cast<float>(trial % 4)).to_vector();
    for (float& logit : logits) logit = trial % 3 == 0 ? std::round(logit) : logit;  // with ties
    if (logits.size() > 1) logits[random.below(std::ssize(logits))] = -INFINITY;
    const SamplingOptions options{0.1 + random.uniform(), trial % 5 == 0 ? random.below(40) : 0,
                                  trial % 2 == 0 ? 1 : random.uniform()};
    Random draws = random.fork(trial);
    const int32_t expected = sample_by_sorting(logits, options, Random(draws).uniform());
    ASSERT_EQ(sample_token(logits, options, draws), expected) << trial;
  }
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
      EXPECT_THAT(answers_to(*model, prompts, {.max_tokens = 3, .ends = {0}, .beams = 64}),
                  ElementsAre(exhaustive_search(*model, prompts[0]),
                              exhaustive_search(*model, prompts[1])));
    }
  }
}

TEST(BeamSearch, ALoopStopsAtTheContextWhateverItsNeighbours) {
  const auto model = make_model(Family::kEncoderDecoder);
  const std::vector<Prompt> prompts = {{{1}, {3, 1}}, {{1}, {2, 0}}, {{1}, {1, 1}}};
  const GenerationOptions never_ends{.max_tokens = 100, .beams = 2};
  const std::vector<Tokens> together = answers_to(*model, prompts, never_ends);
  for (size_t i = 0; i < prompts.size(); ++i) {
    EXPECT_EQ(together[i].size(), 6U);
    EXPECT_EQ(together[i], answers_to(*model, std::span(&prompts[i], 1), never_ends)[0]);
  }
}

TEST(Generate, FiltersActInOrderAndARowLeavesTheBatchWhenItStops) {
  const auto model = make_model(Family::kDecoder);
  std::vector<int64_t> batches;
  Hooks hooks;
  hooks.read(Site::kLogits, [&](const Site&, const Var& x) { batches.push_back(x.shape()[0]); });
  const std::vector<Prompt> prompts = {{{1}}, {{2, 2}}, {{3, 1, 2, 3, 1}}, {{1, 3}}};
  Generator generator(*model, prompts, &hooks);
  GenerationOptions options{.max_tokens = 4, .ends = {0}};
  options.stop = [](const Draft& draft) { return draft.prompt == 3 && draft.answer.size() == 3; };
  options.filters = {[](std::span<float> logits, const Draft&) { logits[2] = 1e3; },
                     [](std::span<float> logits, const Draft& draft) {
                       if (draft.prompt == 1 && draft.tokens.size() == 2) logits[0] = logits[2] + 1;
                     }};
  const std::vector<Continuation> answers = generate(generator, options);
  const auto is = [](const Tokens& ids, bool ended) { return ::testing::FieldsAre(ids, ended); };
  // At the limit of tokens, at an end token, at the end of the context, and by `stop`.
  EXPECT_THAT(answers, ElementsAre(is({2, 2, 2, 2}, false), is({}, true), is({2, 2}, false),
                                   is({2, 2, 2}, true)));
  EXPECT_THAT(batches, ElementsAre(4, 3, 2, 1));
}

TEST(Generate, ManyPromptsRunInBoundedBatchesAndKeepTheirOrder) {
  const auto model = make_model(Family::kDecoder);
  std::vector<Prompt> prompts;
  prompts.reserve(300);
  for (int32_t i = 0; i < 300; ++i) prompts.push_back({Tokens(1 + i % 3, i % 4)});
  std::vector<int64_t> done;
  const std::vector<Continuation> answers = generate(
      *model, prompts, {.max_tokens = 3, .on_batch = [&](int64_t n) { done.push_back(n); }});
  EXPECT_THAT(done, ElementsAre(128, 214, 300));
  for (size_t i = 288; i < 300; ++i)
    EXPECT_EQ(answers[i].ids, generate(*model, {&prompts[i], 1}, {.max_tokens = 3})[0].ids);
  EXPECT_TRUE(generate(*model, {}, {.max_tokens = 3}).empty());
  EXPECT_TRUE(generate(*model, prompts, {.max_tokens = 0})[7].ids.empty());
  EXPECT_THAT(
      message_of<Error>([&] { generate(*model, prompts, {.max_tokens = 1, .sampling = {}}); }),
      HasSubstr("needs a Random for each"));
}

TEST(Generate, ARepeatedPromptGetsTheSamplesThatItGetsAlone) {
  const auto model = make_model(Family::kDecoder);
  const std::vector<Prompt> prompts = {{{1}}, {{1}}, {{2, 3}}, {{2, 3}}, {{2, 3}}, {{3, 3}}};
  std::vector<Random> together, alone;
  for (size_t i = 0; i < prompts.size(); ++i) together.push_back(alone.emplace_back(i));
  const auto answers =
      answers_to(*model, prompts, {.max_tokens = 4, .sampling = {5}, .randoms = together});
  for (size_t i = 0; i < prompts.size(); ++i) {
    const GenerationOptions own{.max_tokens = 4, .sampling = {5}, .randoms = {&alone[i], 1}};
    EXPECT_EQ(answers[i], answers_to(*model, {&prompts[i], 1}, own)[0]);
  }
  EXPECT_FALSE(answers[2] == answers[3] && answers[3] == answers[4]);
}

TEST(Generate, MixedLengthsShareABatchUnlessItWouldBeMostlyPadding) {
  Transformer model({.layers = 1, .heads = 1, .width = 8, .context = 320, .vocab_size = 4});
  model.parameters().initialize(1);
  std::vector<Prompt> prompts;
  prompts.reserve(17);
  for (int32_t i = 0; i < 16; ++i) prompts.push_back({Tokens(1 + 4 * i, 1)});
  const auto batches = [&] {
    std::vector<int64_t> done;
    generate(model, prompts, {.max_tokens = 20, .on_batch = [&](int64_t n) { done.push_back(n); }});
    return done;
  };
  EXPECT_THAT(batches(), ElementsAre(16));
  prompts.push_back({Tokens(300, 1)});
  EXPECT_THAT(batches(), ElementsAre(16, 17));
}

TEST(KvCache, KeepsAnyLayersStateAndReordersIt) {
  KvCache cache(4);
  const Tensor x = Tensor::from_floats({2, 1, 1, 2}, {1, 2, 3, 4});
  EXPECT_EQ(cache.extend("shift", x).shape(), x.shape());
  cache.state("sum") = Tensor::from_floats({2}, {5, 6});
  cache.state("count") = Tensor::from_ints({2, 2}, {1, 2, 3, 4});
  cache.select_rows({1, 1, 0});
  EXPECT_THAT(cache.state("sum").to_vector(), ElementsAre(6, 6, 5));
  EXPECT_TRUE(std::ranges::equal(cache.state("count").ints(), Tokens{3, 4, 3, 4, 1, 2}));
  EXPECT_THAT(message_of<Error>([&] { cache.extend("shift", x); }),
              HasSubstr("cannot take 2 sequences"));
  cache.state("scalar") = Tensor::full({}, 1);
  EXPECT_THAT(message_of<Error>([&] { cache.select_rows({0}); }), HasSubstr("must be the batch"));
}

// ---- A prompt in a batch gets what it gets alone, on random configs.

// It adds the mean of the tokens so far, so it would count any padding on the left.
struct Averaging : Module {
  Averaging(const Module& parent, std::string_view name, const ModelConfig& config,
            const BlockOptions& options)
      : Module(parent, name), block(*this, "block", config, options) {}

  Stream operator()(Stream stream, const Pass& pass) const {
    const Var x = stream.value();
    const Var all = pass.cache != nullptr ? Var(pass.cache->extend(name(), x.value())) : x;
    std::vector<Var> means;
    for (int64_t end = all.shape()[1] - x.shape()[1] + 1; end <= all.shape()[1]; ++end)
      means.push_back(reshape(mean(slice(all, 1, 0, end), 1), x.shape().with(1, 1)));
    return block(Stream(x + concat(means, 1)), pass);
  }

  Block block;
};

ModelConfig random_model(int number, Random& random) {
  const auto one_of = [&]<typename T>(std::initializer_list<T> values) {
    return values.begin()[random.below(std::ssize(values))];
  };
  const std::array families = {Family::kDecoder, Family::kPrefix, Family::kEncoderDecoder};
  const std::array positions = {Positions::kLearned, Positions::kSinusoidal, Positions::kRope,
                                Positions::kRelative, Positions::kNone};
  ModelConfig config{.family = families[number % 3],
                     .layers = 2,
                     .heads = 2,
                     .kv_heads = one_of({1, 2}),
                     .width = 16,
                     .context = one_of({9, 9, 48}),
                     .vocab_size = 11};
  config.positions = positions[number % 5];
  config.span_positions =
      config.family == Family::kPrefix && config.positions == Positions::kLearned;
  config.window = {one_of({0, 3}), 0};
  config.experts = one_of({1, 1, 3});
  config.tie_embeddings = false;
  if (number >= 30) {
    config.block = number % 2 == 0 ? "averaging" : "cached_averaging";
  } else {
    config.residual =
        one_of({ResidualKind::kAdd, ResidualKind::kHyperConnections, ResidualKind::kAttention});
  }
  return config;
}

class BatchOfPrompts : public ::testing::TestWithParam<int> {};

TEST_P(BatchOfPrompts, EachGetsWhatItGetsAlone) {
  register_block<Averaging>("averaging");
  register_block<Averaging>("cached_averaging", {.cache = true});
  Random random(GetParam());
  const ModelConfig config = random_model(GetParam(), random);
  Transformer model(config);
  model.parameters().initialize(1);
  shake(model.parameters(), GetParam(), 0.3F);
  if (random.below(3) == 0)
    model.decoding_rules = std::make_shared<DecodingRules>(DecodingRules{1.5, 3});
  const auto some_tokens = [&](int64_t most) {
    Tokens tokens(1 + random.below(most));
    for (int32_t& token : tokens) token = static_cast<int32_t>(random.below(11));
    return tokens;
  };
  std::vector<Prompt> prompts(4);
  for (Prompt& prompt : prompts) {
    prompt.tokens = some_tokens(config.context + (config.span_positions ? 0 : 2));
    if (config.family == Family::kEncoderDecoder) prompt.source = some_tokens(config.context);
    if (config.span_positions) prompt.blank = random.below(std::ssize(prompt.tokens));
  }

  for (GenerationOptions options : {GenerationOptions{.slide = true},
                                    {.sampling = {}},
                                    {.slide = true, .sampling = {.top_k = 5}},
                                    {.beams = 3}}) {
    options.max_tokens = 7;
    options.ends = {0};
    // Every logit is compared too, since a small error would seldom change a token.
    std::vector<std::vector<float>> logits(prompts.size());
    options.filters = {[&](std::span<float> row, const Draft& draft) {
      logits[draft.prompt].insert(logits[draft.prompt].end(), row.begin(), row.end());
    }};
    std::vector<Random> randoms = {Random(1), Random(2), Random(3), Random(4)};
    options.randoms = randoms;
    Generator batch(model, prompts);
    const std::vector<Continuation> together = generate(batch, options);
    const auto logits_together = logits;
    for (size_t i = 0; i < prompts.size(); ++i) {
      logits[0].clear();
      Random own(i + 1);
      options.randoms = {&own, 1};
      const Continuation alone = generate(model, {&prompts[i], 1}, options)[0];
      EXPECT_THAT(together[i], ::testing::FieldsAre(alone.ids, alone.ended));
      EXPECT_THAT(logits_together[i], ::testing::Pointwise(::testing::FloatNear(1e-3), logits[0]));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Seeded, BatchOfPrompts, ::testing::Range(0, 42));

}  // namespace
}  // namespace tapeformer
