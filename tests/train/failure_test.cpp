// The test of failure, the ramp, and sweeps that stop their failed cells.

#include <cmath>
#include <random>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/io/text.h"
#include "train/lab/ramp.h"
#include "train/runs/failure_watch.h"
#include "train/runs/run.h"

namespace tapeformer {
namespace {

constexpr double kGuessing = 3.3;

double healthy_loss(int64_t step) { return 2.2 + 2 * std::exp(-static_cast<double>(step) / 30); }

// Over 600 steps, whose rate is their number, with the noise of a small batch.
FailureWatch watched(const std::function<double(int64_t)>& loss, uint64_t seed,
                     std::optional<double> guessing = kGuessing) {
  std::mt19937_64 random(seed);
  std::uniform_real_distribution<double> noise(-0.12, 0.12);
  FailureWatch watch(guessing, 0);
  for (int64_t step = 1; step <= 600; ++step)
    watch.add({step, loss(step) + noise(random), static_cast<double>(step)}, 600);
  return watch;
}

TEST(FailureWatch, FindsTheStepAtWhichALastingSpikeOrANanBegan) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    const auto start = static_cast<int64_t>(100 + 9 * seed);
    for (const std::optional<double> guessing :
         {std::optional(kGuessing), std::optional<double>()}) {
      const FailureWatch spike = watched(
          [&](int64_t step) { return step < start ? healthy_loss(step) : 3.35; }, seed, guessing);
      ASSERT_TRUE(spike.failure());
      EXPECT_EQ(spike.failure()->kind, Failure::kSpike);
      EXPECT_EQ(spike.failure()->step, start);
      EXPECT_EQ(spike.largest_stable_rate(), start - 1);
    }
    for (const int64_t wild_steps : {0, 5, 30}) {
      const FailureWatch nan = watched(
          [&](int64_t step) {
            return step < start ? healthy_loss(step) : step < start + wild_steps ? 50 : NAN;
          },
          seed);
      EXPECT_EQ(nan.failure().value().kind, Failure::kNotFinite);
      EXPECT_EQ(nan.largest_stable_rate(), start - 1);
    }
  }
}

TEST(FailureWatch, LetsASpikeComeBackAndASlowRunLearn) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    const FailureWatch recovers = watched(
        [](int64_t step) { return step >= 200 && step < 245 ? 9 : healthy_loss(step); }, seed);
    EXPECT_FALSE(recovers.failure());
    EXPECT_EQ(recovers.largest_stable_rate(), 600);
    EXPECT_FALSE(recovers.is_failing());
    EXPECT_FALSE(watched([](int64_t step) { return 4.2 - 0.002 * static_cast<double>(step); }, seed)
                     .failure());
    // The run ends before this spike has lasted long enough, but it is not counted as stable.
    const FailureWatch late =
        watched([](int64_t step) { return step > 580 ? 9 : healthy_loss(step); }, seed);
    EXPECT_FALSE(late.failure());
    EXPECT_EQ(late.largest_stable_rate(), 580);
    EXPECT_TRUE(late.is_failing());
    EXPECT_TRUE(watched([](int64_t step) { return step > 596 ? 9 : healthy_loss(step); }, seed)
                    .is_failing());
  }
}

TEST(FailureWatch, FindsAPlateauOnlyWhereItKnowsTheLossOfGuessing) {
  const auto stuck = [](int64_t step) { return std::max(kGuessing, healthy_loss(step)); };
  for (uint64_t seed = 0; seed < 40; ++seed) {
    EXPECT_EQ(watched(stuck, seed).failure().value().kind, Failure::kPlateau);
    const FailureWatch unjudged = watched([](int64_t) { return kGuessing; }, seed, std::nullopt);
    EXPECT_FALSE(unjudged.failure());
    EXPECT_FALSE(unjudged.largest_stable_rate());
  }
}

TEST(FailureWatch, GivesNoRateToARunThatNeverLearnt) {
  for (const double end : {kGuessing, double{NAN}}) {
    const FailureWatch watch =
        watched([&](int64_t step) { return step < 60 ? kGuessing : end; }, 1);
    EXPECT_TRUE(watch.failure());
    EXPECT_FALSE(watch.largest_stable_rate());
  }
}

class Ramp : public FolderTest {
 protected:
  Request ramp(Strings overrides = {}) const {
    overrides.insert(overrides.begin(),
                     {"schedule.decay=ramp", "schedule.ramp_factor=1e5", "train.steps=300",
                      "train.eval_every=0", "diagnostics.every=0"});
    return load_config(file_, overrides);
  }

 private:
  fs::path file_ = write_tiny_config();
};

TEST_F(Ramp, RisesGeometricallyStopsOnceItHasFailedAndResumesExactly) {
  const Summary whole = train(ramp(), {at("whole")}).summary;
  ASSERT_EQ(whole.status, RunStatus::kAbandoned);
  const std::vector<Metrics> lines = read_metrics(at("whole"));
  ASSERT_EQ(std::ssize(lines), whole.steps);
  for (size_t i = 3; i < lines.size(); ++i)
    ASSERT_NEAR(lines[i].lr / 0.01 / std::pow(1e5, static_cast<double>(i - 3) / 297), 1, 1e-9);
  const Failure failure = whole.failure.value();
  EXPECT_EQ(failure.kind, Failure::kSpike);
  EXPECT_EQ(whole.largest_stable_lr, lines.at(failure.step - 2).lr);
  EXPECT_EQ(read_summary(at("whole"))->largest_stable_lr, whole.largest_stable_lr);

  for (const int64_t stop : {int64_t{15}, failure.step + 20, INT64_MAX, INT64_MAX})
    train(ramp(), {.folder = at("parts"), .resume = true, .stop_after = stop});
  const Summary parts = read_summary(at("parts")).value();
  EXPECT_EQ(parts.status, RunStatus::kAbandoned);
  EXPECT_EQ(parts.steps, whole.steps);
  EXPECT_EQ(parts.largest_stable_lr, whole.largest_stable_lr);
  EXPECT_EQ(parts.val_loss, whole.val_loss);
}

TEST_F(Ramp, ASweepTellsALimitFromALowerBound) {
  write("s.yaml",
        "base: tiny.yaml\nset: {schedule.decay: ramp, train.steps: 200, train.eval_every: 0}\n"
        "grid: {schedule.ramp_factor: [2, 1e5], seed: [1, 2]}\n");
  const Outcome outcome =
      shell("tapeformer sweep s.yaml --out s && tapeformer report s --table t.md");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  using ::testing::ContainsRegex;
  EXPECT_THAT(split_lines(read("s/results.csv")),
              ElementsAre(HasSubstr("failure,failure_step,largest_stable_lr,is_lower_bound"),
                          ContainsRegex(",,,0.019[0-9]*,true$"), ContainsRegex("true$"),
                          ContainsRegex("abandoned.*,spike,.*false$"), ContainsRegex("false$")));
  EXPECT_THAT(read("t.md"),
              ContainsRegex(R"(\| 2 \| ramp_factor 2.0 \| ≥ 0.0199 ± 0 \| 2 \| 2 never failed)"));
  EXPECT_THAT(read("s/report.html"), HasSubstr("That is a lower bound"));
}

TEST_F(Ramp, ALowerBoundIsNeverSaidToBearLess) {
  std::vector<RunRecord> runs;
  for (const auto& [name, rate, fails] :
       {std::tuple("high", 0.1, true), {"bound", 0.01, false}, {"low", 0.001, true}}) {
    for (const int64_t seed : {1, 2}) {
      RunRecord& run =
          runs.emplace_back(RunRecord{.config = ramp(), .summary = Summary(), .values = {name}});
      run.config.seed = seed;
      run.summary->status = RunStatus::kCompleted;
      run.summary->largest_stable_lr = rate;
      if (fails) run.summary->failure = Failure{Failure::kSpike, 9};
    }
  }
  EXPECT_THAT(ramp_findings(Study({"arm"}, runs)),
              ElementsAre(HasSubstr("cannot be told from bound, and bears more than the others"),
                          AllOf(HasSubstr("≥ 0.01"), HasSubstr("more than every setting below")),
                          HasSubstr("With low")));

  for (size_t i = 4; i < 6; ++i) runs[i].config.optimizer.lr /= 10;
  const Strings apart = ramp_findings(Study({"arm"}, runs));
  EXPECT_THAT(apart.at(0), HasSubstr("different ramps, so their rates are not ranked"));
  EXPECT_THAT(apart, ::testing::Each(Not(HasSubstr("bears more"))));
}

TEST_F(Ramp, ASweepAbandonsAFailedCellOnceAndCanTakeItUpAgain) {
  write("s.yaml",
        "base: tiny.yaml\nset: {train.steps: 200, train.eval_every: 0}\n"
        "grid: {optimizer.lr: [0, 0.01]}\n");
  const std::string sweep = "tapeformer sweep s.yaml --out s";
  EXPECT_EQ(shell(sweep + " train.stop_on_failure=true").status, 0);
  EXPECT_THAT(split_lines(read("s/results.csv")),
              ElementsAre(HasSubstr("failure"), ::testing::ContainsRegex("abandoned.*plateau"),
                          HasSubstr("trained")));
  EXPECT_LT(read_summary(at("s/lr=0"))->steps, 200);
  EXPECT_THAT(shell(sweep + " train.stop_on_failure=true").err, HasSubstr("0 of 2 cells to run"));
  EXPECT_THAT(shell(sweep).err, HasSubstr("1 of 2 cells to run"));
  EXPECT_THAT(read("s/results.csv"), HasSubstr("stalled"));
  EXPECT_EQ(read_summary(at("s/lr=0"))->steps, 200);
}

TEST_F(Ramp, ThatNeverLearntHasAdviceInPlaceOfARate) {
  write("s.yaml",
        "base: tiny.yaml\nset: {schedule: {decay: ramp, ramp_factor: 2}, train.steps: 200}\n"
        "grid: {optimizer.lr: [1e-9, 30]}\n");
  const Outcome outcome =
      shell("tapeformer sweep s.yaml --out s && tapeformer report s --table t.csv");
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr("start the ramp lower"), Not(HasSubstr("stable up to"))));
  EXPECT_THAT(split_lines(read("t.csv")),
              ElementsAre(HasSubstr("largest_stable_lr"),
                          "1e-9,lr 1.0e-9,,,false,0,1 never learnt: start the ramp higher",
                          "30,lr 30.0,,,false,0,1 never learnt: start the ramp lower"));
  EXPECT_THAT(read("s/lr=30/log.txt"), HasSubstr("no stable learning rate was found"));
}

TEST_F(Ramp, ThatEndsInASpikeIsNotSaidNeverToHaveFailed) {
  // The same rates, cut off 20 steps into the spike.
  const int64_t steps = train(ramp(), {at("whole")}).summary.failure.value().step + 20;
  const double factor = std::pow(1e5, static_cast<double>(steps - 4) / 296);
  train(
      ramp({fmt::format("train.steps={}", steps), fmt::format("schedule.ramp_factor={}", factor)}),
      {at("cut")});
  ASSERT_EQ(shell("tapeformer report cut --table t.md").status, 0);
  EXPECT_THAT(read("t.md"), HasSubstr("1 was failing when the ramp ended"));
}

}  // namespace
}  // namespace tapeformer
