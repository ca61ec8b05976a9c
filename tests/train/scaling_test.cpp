// muP, the coordinate check and the fit of loss against compute.

#include "train/lab/scaling.h"

#include <cmath>

#include "core/random.h"
#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/lab/coordinate_check.h"
#include "train/models/loading.h"
#include "train/runs/run.h"

namespace tapeformer {
namespace {

class Mup : public FolderTest {
 protected:
  Request config(const Strings& overrides) const { return load_config(file_, overrides); }

 private:
  fs::path file_ = write_tiny_config();
};

TEST_F(Mup, AtTheBaseSizeItIsThePlainModel) {
  for (const std::string name : {"adamw", "muon"}) {
    const auto weights = [&](const std::string& folder, Strings settings) {
      settings.push_back("optimizer.name=" + name);
      train(config(settings), {at(name + folder)});
      return load_transformer(open_model(at(name + folder) / "last.ckpt"))
          ->parameters()
          .values()
          .clone();
    };
    const Tensor plain = weights("plain", {});
    EXPECT_EQ(
        largest_difference(plain, weights("base", {"model.base_width=16", "model.base_layers=2"})),
        0);
    EXPECT_GT(largest_difference(plain, weights("wider", {"model.base_width=8"})), 0.01);
    EXPECT_GT(largest_difference(plain, weights("deeper", {"model.base_layers=1"})), 0.01);
  }
}

TEST_F(Mup, WhatItHasNoRuleForIsRefusedByName) {
  EXPECT_THAT(message_of([&] {
                config({"model.base_width=8", "optimizer.name=sgd"});
              }),
              HasSubstr("sgd"));
  EXPECT_THAT(message_of([&] {
                config({"model.base_layers=1", "model.norm_placement=post"});
              }),
              HasSubstr("base_layers"));
}

TEST_F(Mup, ActivationsMoveAsFarAtAnyWidthOnlyUnderMup) {
  for (const std::string init : {"normal", "fan_in"}) {
    const std::vector<Movement> moved =
        check_coordinates(config({"model.vocab_size=50", "model.tie_embeddings=false",
                                  "optimizer.lr=0.003", "model.init=" + init}),
                          {"32", "256"}, 1);
    ASSERT_EQ(moved.size(), 4U);
    for (size_t place = 0; place < 3; ++place) {
      EXPECT_GT(moved[1].by_layer[place] / moved[0].by_layer[place], 2.5) << init << place;
      EXPECT_NEAR(std::log2(moved[3].by_layer[place] / moved[2].by_layer[place]), 0, 0.7)
          << init << place;
    }
  }
  EXPECT_THAT(message_of([&] {
                check_coordinates(config({"model.vocab_size=50"}), {"16", "20"}, 1);
              }),
              HasSubstr("whole number of heads"));
}

TEST(ScalingLaw, TheIntervalUsuallyHoldsTheTrueExponent) {
  Random random(1);
  int held = 0;
  for (int trial = 0; trial < 20; ++trial) {
    const PowerLaw truth{.scale = 30, .exponent = 0.05 + 0.01 * trial};
    const Tensor noise = random.normal({8});
    std::vector<PowerLaw::Point> points;
    for (const float error : noise.floats()) {
      const double compute = 1e9 * std::pow(3, points.size());
      points.push_back({compute, truth(compute) * (1 + 0.003 * error)});
    }
    const PowerLaw fit = fit_power_law(points).value_or(PowerLaw());
    EXPECT_NEAR(fit.exponent, truth.exponent, 0.02);
    held += fit.least_exponent <= truth.exponent && truth.exponent <= fit.most_exponent ? 1 : 0;
  }
  EXPECT_GE(held, 16);
}

TEST(ScalingLaw, IsFittedToTheBestRunsOfAStudy) {
  const PowerLaw truth{.floor = 1.2, .scale = 80, .exponent = 0.17};
  std::vector<RunRecord> runs;
  for (int budget = 0; budget < 6; ++budget) {
    for (int size = 0; size < 6; ++size) {
      Summary summary{
          .status = RunStatus::kCompleted, .parameters = 1000 << size, .baseline_loss = 9};
      summary.flops = 1e10 * std::pow(4, budget);
      summary.val_loss = truth(*summary.flops) + 0.05 * std::abs(size - budget);
      runs.push_back(
          {.summary = summary, .values = {std::to_string(size), std::to_string(budget)}});
    }
  }
  const Scaling scaling(Study({"model.width", "train.steps"}, runs));
  EXPECT_NEAR(scaling.law().value_or(PowerLaw()).exponent, 0.17, 1e-3);
  EXPECT_NEAR(scaling.law().value_or(PowerLaw()).floor, 1.2, 0.02);
  EXPECT_THAT(scaling.finding(), HasSubstr("the 6 best"));
}

}  // namespace
}  // namespace tapeformer
