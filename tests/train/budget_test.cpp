// train.minutes, and the recipes that use it. How long a run really takes is for the benchmarks.

#include <chrono>
#include <cmath>
#include <thread>

#include "autograd/tape.h"
#include "core/random.h"
#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/models/factory.h"
#include "train/models/loading.h"
#include "train/models/sizing.h"
#include "train/runs/preview.h"
#include "train/runs/run.h"

namespace tapeformer {
namespace {

Request shipped_recipe(const std::string& name, const Strings& overrides = {}) {
  return load_config(fs::path(SOURCE_FOLDER) / "configs" / (name + ".yaml"), overrides);
}

Request sized(const Resources& resources, const Strings& overrides = {},
              const std::string& recipe = "pretrain") {
  Request request = shipped_recipe(recipe, overrides);
  choose_sizes(resources, request);
  request.model.vocab_size = request.data.vocab_size;
  return request;
}

TEST(Sizing, TheLastOfStepsEpochsAndMinutesWins) {
  const Strings lengths = {"train.steps=7", "train.epochs=2", "train.minutes=3"};
  for (size_t first = 0; first < 3; ++first) {
    for (size_t last = 0; last < 3; ++last) {
      const Config config = shipped_recipe("quickstart", {lengths[first], lengths[last]});
      for (const Config& same : {config, stored_config(to_yaml(config), "stored")}) {
        EXPECT_EQ(same.train.epochs.has_value(), last == 1);
        EXPECT_EQ(same.train.minutes.has_value(), last == 2);
      }
    }
  }
}

TEST(Sizing, MoreComputeNeverGivesASmallerModel) {
  for (const double bytes : {3e3, 1e6, 3e7, 1e12}) {
    int64_t before = 0;
    for (int power = 9; power <= 17; ++power) {
      const int64_t count = make_model(sized({std::pow(10, power), bytes}))->parameters().count();
      EXPECT_GE(count, before) << bytes << " bytes, 1e" << power;
      before = count;
    }
  }
}

TEST(Sizing, OnlyTextThatComesAgainAndAgainIsGuardedAgainstMemorising) {
  const Request plenty = sized({2e13, 1e9}, {}, "pretrain-best");
  const Request little = sized({2e13, 3e5}, {}, "pretrain-best");
  EXPECT_EQ(plenty.model.dropout, 0);
  EXPECT_GT(little.model.dropout, 0.1);
  EXPECT_GT(little.optimizer.weight_decay, 2 * plenty.optimizer.weight_decay);
  EXPECT_LT(little.data.vocab_size, plenty.data.vocab_size);
  EXPECT_NE(value_of(plenty, "model.bigram_rows"), "0");
  EXPECT_EQ(value_of(little, "model.bigram_rows"), "0");
}

TEST(Sizing, WhatIsSetStaysAndTheRestFitsAroundIt) {
  const Strings settings = {"model.layers=5",       "model.width=120",    "model.heads=6",
                            "model.kv_heads=2",     "model.head_size=20", "model.context=77",
                            "model.dropout=0.01",   "train.batch_size=3", "data.vocab_size=999",
                            "optimizer.matrix_lr=1"};
  for (uint64_t seed = 0; seed < 40; ++seed) {
    Random random(seed);
    Strings chosen;
    for (const std::string& setting : settings) {
      if (random.below(3) == 0) chosen.push_back(setting);
    }
    const Resources resources{std::pow(10, 10 + random.below(7)),
                              std::pow(10, 4 + random.below(6))};
    const Request request = sized(resources, chosen);  // which also validates it
    for (const Difference& change : differences(shipped_recipe("pretrain", chosen), request))
      EXPECT_FALSE(request.sets(change.key)) << change.key << ", seed " << seed;
  }
}

TEST(Sizing, StepsBeforeTheDecayHaveTheRatesOfAnyLongerRun) {
  for (const Decay decay : {Decay::kConstant, Decay::kCosine, Decay::kLinear, Decay::kWsd}) {
    const ScheduleConfig schedule{.warmup_steps = 4, .decay = decay, .decay_fraction = 0.7};
    for (int64_t steps = 8; steps < 60; ++steps) {
      const int64_t flat = steps_before_decay(schedule, steps);
      for (int64_t step = 1; step <= flat; ++step)
        ASSERT_EQ(rate_factor(schedule, step, steps), rate_factor(schedule, step, 1000));
      if (decay != Decay::kConstant) {
        ASSERT_LT(rate_factor(schedule, flat + 2, steps), 1);
      }
    }
  }
}

TEST(Sizing, ARevisionKeepsTheEarlierRatesAndEndsTheDecayAtTheNewLastStep) {
  const ScheduleConfig schedule{.warmup_steps = 0, .decay = Decay::kLinear, .final_lr_fraction = 0};
  // Ten steps, which become seven after the fifth, and ten again after the sixth.
  const std::vector<int64_t> revisions = {5, 10, 6, 7};
  std::vector<double> rates(10);
  for (int step = 1; step <= 10; ++step)
    rates[step - 1] = rate_factor(schedule, step, 10, revisions);
  EXPECT_THAT(rates,
              ::testing::Pointwise(::testing::DoubleNear(1e-12),
                                   {1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.25, 0.1875, 0.125, 0.0625}));
}

TEST(Sizing, StepsInPlaceOfABudgetGetTheSizesOfARunThatLong) {
  const auto width_for = [](const std::string& length) {
    Request request = shipped_recipe("pretrain", {length});
    EXPECT_TRUE(has_open_sizes(request));
    choose_sizes({flops_of_length(1e8, request), 1e8}, request);
    return request.model.width;
  };
  EXPECT_LT(width_for("train.steps=300"), width_for("train.steps=5000"));
  EXPECT_LT(width_for("train.epochs=0.01"), width_for("train.epochs=1"));
  EXPECT_FALSE(has_open_sizes(shipped_recipe("pretrain", {"train.minutes=null"})));
}

// Twenty different tokens, twice over. Nothing but copying predicts the second half.
TEST(InductionInit, AModelCopiesBeforeAnyTraining) {
  constexpr int64_t kHalf = 20, kLength = 2 * kHalf;
  Ids ids(kLength);
  for (int64_t i = 0; i < kLength; ++i) ids[i] = static_cast<int32_t>(i % kHalf * 77 % 300);
  const Strings shape = {"model.layers=2", "model.width=128", "model.heads=2",
                         "model.vocab_size=300"};
  for (Strings settings :
       {Strings(), {"model.block=speedrun", "model.value_embeddings=false", "model.kv_heads=1"}}) {
    settings.insert(settings.end(), shape.begin(), shape.end());
    const auto model = make_model(shipped_recipe("pretrain", settings));
    model->parameters().initialize(1);
    std::vector<Tensor> looked_at;  // by layer: [1, heads, queries, 1]
    Hooks hooks;
    hooks.read("*.attention.pattern", [&](const Site&, const Var& pattern) {
      looked_at.push_back(top_k(pattern, 1).indices.value());
    });
    const Var logits =
        (*model)({.tokens = {Tensor::from_ints({1, kLength}, ids)}, .hooks = &hooks});
    int64_t one_back = 0, after_the_match = 0;
    for (int64_t i = kHalf; i < kLength; ++i) {
      one_back += looked_at.at(0).ints()[i] == i - 1 ? 1 : 0;
      after_the_match += looked_at.at(1).ints()[i] == i - kHalf + 1 ? 1 : 0;
    }
    EXPECT_GE(one_back, 18);
    EXPECT_GE(after_the_match, 15);

    const Tensor next = Tensor::from_ints({kHalf - 1}, Ids(ids.begin() + 1, ids.begin() + kHalf));
    const auto loss_from = [&](int64_t first) {
      const Var rows = reshape(slice(logits, 1, first, first + kHalf - 1), {kHalf - 1, 300});
      return mean(cross_entropy(rows, next)).value().item();
    };
    EXPECT_LT(loss_from(kHalf), loss_from(0));
  }
  EXPECT_THAT(message_of([] { shipped_recipe("pretrain", {"model.positions=learned"}); }),
              HasSubstr("model.induction_init needs"));
}

// As if other work had taken the machine, half-way through a run.
struct Stall : RunObserver {
  void started(const RunSetup& run, const fs::path& /*folder*/) override {
    train = &run.config.train;
  }
  void stepped(const Metrics& metrics) override {
    if (metrics.step >= train->steps / 2 && !std::exchange(is_over, true))
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }

  const TrainConfig* train = nullptr;
  bool is_over = false;
};

class Budget : public FolderTest {
 protected:
  Tensor weights(const std::string& folder) const {
    return load_transformer(open_model(at(folder) / "last.ckpt"))->parameters().values();
  }
  Request recipe(const std::string& minutes) const {
    return shipped_recipe(
        "pretrain-best", {"data.path=" + at("text.txt").string(), "model.width=16", "model.heads=2",
                          "model.head_size=8", "model.context=16", "train.batch_size=8",
                          "data.validation_fraction=0.2", "train.minutes=" + minutes});
  }
  int64_t steps_of(const std::string& folder) const {
    return load_config(at(folder) / "config.yaml").train.steps;
  }

  const fs::path tiny = write_tiny_config();
};

TEST_F(Budget, ItsConfigRepeatsTheRunBitForBit) {
  for (const Request& request :
       {recipe("0.01"), load_config(tiny, {"train.minutes=0.005", "schedule.decay=cosine",
                                           "model.dropout=0.1", "optimizer.name=adam"})}) {
    const std::string name = request.model.block;
    Stall stall;
    const Summary first = train(request, {.folder = at(name), .observers = {&stall}}).summary;
    const Request stored = load_config(at(name) / "config.yaml");
    EXPECT_FALSE(stored.train.minutes);
    EXPECT_EQ(first.steps, stored.train.steps);
    EXPECT_EQ(train(stored, {at(name + "-again")}).summary.val_loss, first.val_loss);
    EXPECT_EQ(largest_difference(weights(name), weights(name + "-again")), 0);
  }
}

// No machine could spend this budget, so the limit on passes sets the steps.
TEST_F(Budget, LittleTextEndsTheRunEarlyAndAResumedRunKeepsItsPlan) {
  write("text.txt", sample_text(30));
  const Notes notes;
  train(recipe("1000"), {.folder = at("a"), .stop_after = 3});
  EXPECT_THAT(notes.text, HasSubstr("there is little text for 1000 minutes"));
  const int64_t steps = steps_of("a");
  EXPECT_EQ(train(recipe("1000"), {.folder = at("a"), .resume = true}).summary.steps, steps);
  train(load_config(at("a/config.yaml")), {at("b")});
  EXPECT_EQ(largest_difference(weights("a"), weights("b")), 0);

  train(recipe("2000"), {.folder = at("a"), .resume = true, .stop_after = steps + 1});
  EXPECT_EQ(steps_of("a"), 2 * steps);
  EXPECT_THAT(message_of([&] { train(recipe("1000"), {.folder = at("b"), .resume = true}); }),
              HasSubstr("has a length in steps"));
}

TEST_F(Budget, ASmallSourceThatFillsTheBatchesCountsAsLittleText) {
  write("small.txt", sample_text(30, 2));
  const OrderedJson preview = preview_run(
      load_config(
          tiny, {"train.minutes=1000", "data.weights=[1, 9]",
                 "data.path=[" + at("text.txt").string() + ", " + at("small.txt").string() + "]"}),
      0);
  EXPECT_NEAR(preview["sources"][1]["passes"].get<double>(), kMostPasses / 0.9, 0.5);
}

}  // namespace
}  // namespace tapeformer
