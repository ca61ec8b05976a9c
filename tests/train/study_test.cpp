// What a report may claim, and the parts of a sweep that plan it and time it.

#include "core/random.h"
#include "tests/support.h"
#include "train/io/text.h"
#include "train/lab/report.h"
#include "train/lab/sweep_file.h"
#include "train/lab/sweep_forecast.h"

namespace tapeformer {
namespace {

struct MadeUpArm {
  Strings values;
  std::vector<double> losses;  // by seed
};

// An axis model.layers also sets that key.
Study made_up_study(const Strings& axes, const std::vector<MadeUpArm>& arms) {
  std::vector<RunRecord> runs;
  for (const auto& [values, losses] : arms) {
    for (size_t seed = 0; seed < losses.size(); ++seed) {
      RunRecord& run =
          runs.emplace_back(RunRecord{.summary = Summary{.status = RunStatus::kCompleted,
                                                         .val_loss = losses[seed],
                                                         .baseline_loss = 3.3},
                                      .metrics = {{1, 4.0}},
                                      .values = values});
      run.config.seed = static_cast<int64_t>(seed);
      for (size_t axis = 0; axis < axes.size(); ++axis) {
        if (axes[axis] == "model.layers") run.config.model.layers = std::stoi(values[axis]);
      }
    }
  }
  return {axes, runs};
}

std::string said_of(const Study& study) {
  std::string text;
  for (const std::string& sentence : findings(study)) text += sentence + "\n";
  return text;
}

TEST(Findings, ClaimOnlyWhatExceedsTheSpreadOfTheSeeds) {
  const auto against = [](const std::vector<double>& losses) {
    return said_of(made_up_study({"arm"}, {{{"a"}, {2.0, 2.1, 2.2}}, {{"b"}, losses}}));
  };
  // Each deviation is 0.1.
  EXPECT_THAT(against({2.21, 2.31, 2.41}),
              HasSubstr("is 2.100 ± 0.100, with a. That is below every"));
  EXPECT_THAT(against({2.19, 2.29, 2.39}), HasSubstr("cannot tell that from b"));
  EXPECT_THAT(against({2.9}),
              AllOf(HasSubstr("cannot tell that from b"), HasSubstr("only one seed")));
}

TEST(Findings, ClaimNothingFromOneSeedHoweverOftenItIsRun) {
  Random random(1);
  for (int trial = 0; trial < 20; ++trial) {
    std::vector<MadeUpArm> arms;
    for (const char* layers : {"2", "8"}) {
      for (const char* rate : {"0.1", "0.2", "0.3"})
        arms.insert(arms.end(), 2, {{layers, rate}, {2 + 1.4 * random.uniform()}});
    }
    const std::string said = said_of(made_up_study({"model.layers", "optimizer.lr"}, arms));
    EXPECT_THAT(said, HasSubstr("No difference between settings is claimed"));
    for (const char* claim : {"below every", "Depth lowers", "Depth raises", "does worse",
                              "instead", "The best learning rate"})
      EXPECT_THAT(said, Not(HasSubstr(claim)));
  }
}

TEST(Findings, TakeEachDepthAtItsOwnBestRate) {
  std::vector<MadeUpArm> arms;
  const auto add = [&](const char* design, const char* layers,
                       const std::array<double, 3>& losses) {
    for (size_t i = 0; i < 3; ++i)
      arms.push_back(
          {{design, layers, std::to_string(i + 1)}, {losses[i] - 0.01, losses[i] + 0.01}});
  };
  add("gains", "2", {2.5, 2.4, 2.5});
  add("gains", "8", {2.2, 2.6, 3.3});
  add("loses", "2", {2.5, 2.4, 2.5});
  add("loses", "8", {2.7, 2.6, 2.61});
  add("level", "2", {2.5, 2.4, 2.5});
  add("level", "8", {2.5, 2.42, 2.5});
  const Study study = made_up_study({"arm", "model.layers", "optimizer.lr"}, arms);
  EXPECT_THAT(said_of(study),
              AllOf(HasSubstr("lowers the loss of gains (-0.200 from 2 to 8 layers)."),
                    HasSubstr("raises the loss of loses (+0.200"),
                    HasSubstr("seeds for level (+0.020"), HasSubstr("2 or 3 for loses, layers 8"),
                    HasSubstr("may do better, for gains, layers 8."),
                    HasSubstr("worse than the best for gains, layers 8 (by 0.400).")));
  EXPECT_THAT(report_page("t", study).html(), HasSubstr("Validation loss by depth"));
}

TEST(Findings, AdviseDiagnosticsOnce) {
  const Study study = made_up_study({"arm"}, {{{"a"}, {3.3}}, {{"b"}, {3.3}}});
  EXPECT_THAT(findings(study), ::testing::Contains(HasSubstr("diagnostics.every")).Times(1));
  EXPECT_THAT(said_of(study), HasSubstr("in a new folder"));
}

TEST(Forecast, WeighsCellsByTheirCostUntilTheirLikeHasRun) {
  Forecast forecast(2);
  for (size_t cell = 0; cell < 6; ++cell) {
    Config config;
    config.seed = static_cast<int64_t>(cell);
    config.model.layers = cell < 2 ? 1 : 10;
    forecast.add(cell, config, 1);
  }
  EXPECT_FALSE(forecast.seconds_left());
  forecast.update(0, {.whole = 4, .left = 3});
  EXPECT_NEAR(forecast.seconds_left().value(), (3 + 4 + 4 * 40) / 2.0, 1e-6);
  forecast.end(0, 4);
  forecast.end(1, 4);
  forecast.end(2, 100);
  EXPECT_NEAR(forecast.seconds_left().value(), 3 * 100 / 2.0, 1e-6);
  forecast.end(3, std::nullopt);
  forecast.end(4, 100);
  EXPECT_NEAR(forecast.seconds_left().value(), 100, 1e-6);  // one cell cannot use two cores
}

class Sweeps : public FolderTest {
 protected:
  fs::path tiny_ = write_tiny_config();
};

TEST_F(Sweeps, AnAxisMayBeOfNamedSettingsAndAnOverrideMayPickSome) {
  const fs::path file =
      write("s.yaml",
            "arms: {a: {}, b: {model.bias: false}}\n"
            "grid: {size: {plain: {}, 0.5 wide: {model: {width: 64, heads: 2}}}}");
  const SweepPlan plan = read_sweep(file, {"arm=b"});
  EXPECT_THAT(plan.axes, ElementsAre("arm", "size"));
  ASSERT_EQ(plan.cells.size(), 2U);
  EXPECT_THAT(plan.cells[1].values, ElementsAre("b", "0.5 wide"));
  EXPECT_EQ(plan.cells[1].config.model.width, 64);
  EXPECT_EQ(plan.cells[0].config.model.width, ModelConfig().width);
  for (const auto& [override, error] : {std::pair("arm=c", "has no arm 'c'"),
                                        {"model.heads=1", "would undo"},
                                        {"grid.other.x.model.bias=true", "would undo"},
                                        {"grid.modle.layers=[1]", "modle.layers"},
                                        {"parameters=1000", "model.width is chosen"}}) {
    const Strings overrides = {override};
    EXPECT_THAT(message_of([&] { read_sweep(file, overrides); }), HasSubstr(error));
  }
}

TEST_F(Sweeps, ParametersTradeWidthForLayers) {
  write("s.yaml",
        "base: tiny.yaml\nparameters: 30000\nset: {train.steps: 1}\n"
        "grid: {model.residual: [add, mhc], model.layers: [1, 5]}\n");
  const Outcome outcome = shell("tapeformer sweep s.yaml --out s");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  for (const char* cell : {"add,layers=1", "add,layers=5", "mhc,layers=1", "mhc,layers=5"})
    EXPECT_NEAR(read_summary(at("s/residual=" + std::string(cell)))->parameters, 30000, 900)
        << cell;
  EXPECT_THAT(shell("tapeformer sweep s.yaml --out s").err, HasSubstr("0 of 4 cells"));
  EXPECT_THAT(shell("tapeformer sweep s.yaml parameters=50 --out t").err,
              HasSubstr("Ask for more"));
}

TEST_F(Sweeps, AFolderGivesTheSameReportAgainAndATable) {
  write("s.yaml",
        "base: tiny.yaml\narms: {good: {}, bad: {model.heads: 3}}\ngrid: {seed: [1, 2]}\n");
  shell("tapeformer sweep s.yaml --out s");
  ASSERT_EQ(shell("tapeformer report s --out again.html --table t.csv").status, 0);
  const std::string page = read("s/report.html");
  const size_t settings = page.find("<h2>Settings");
  EXPECT_TRUE(read("again.html").starts_with(page.substr(0, settings)));
  EXPECT_THAT(split_lines(read("t.csv")),
              ElementsAre("arm,val_loss_mean,val_loss_deviation,seeds,outcomes",
                          ::testing::ContainsRegex("^good,[0-9.]+,[0-9.e-]+,2,"),
                          ::testing::ContainsRegex("^bad,,,0,\"?2 failed \\(.*does not divide")));
  EXPECT_THAT(page,
              ::testing::ContainsRegex("With bad, a cell failed to run [^<]*does not divide"));
  write("s/.tapeformer-sweep", "");  // as an earlier release left it
  ASSERT_EQ(shell("tapeformer report s --table t.csv").status, 0);
  EXPECT_THAT(read("t.csv"), ::testing::ContainsRegex("\n[0-9.]+,[0-9.e-]+,2,"));
  EXPECT_THAT(shell("tapeformer report s --table t.txt").err, HasSubstr(".csv, .md or .tex"));
  EXPECT_EQ(shell("tapeformer report s").status, 2);
  write("mine.tex", "mine");
  EXPECT_THAT(shell("tapeformer report s --table mine.tex").err, HasSubstr("another --table"));
}

TEST_F(Sweeps, ResultsKeepTheEarlierCellsThatCompare) {
  write("s.yaml",
        "base: tiny.yaml\nset: {train.steps: 2}\narms: {a: {}, b: {model.bias: false}}\ngrid: "
        "{seed: [1]}\n");
  const auto rows_after = [&](const std::string& overrides) {
    EXPECT_EQ(shell("tapeformer sweep s.yaml --out s " + overrides).status, 0) << overrides;
    Strings rows = split_lines(read("s/results.csv"));
    for (std::string& row : rows) row.resize(3);
    return Strings(rows.begin() + 1, rows.end());
  };
  rows_after("");
  EXPECT_THAT(rows_after("arm=a seed=2"), ElementsAre("a,1", "a,2", "b,1"));
  ASSERT_EQ(shell("tapeformer report s --table t.csv").status, 0);
  EXPECT_THAT(read("t.csv"), ::testing::ContainsRegex("\na,[^,]+,[^,]+,2,"));

  ASSERT_TRUE(fs::exists(at("s/figures/outcomes.svg")));
  write("s/figures/mine.svg", read("s/figures/outcomes.svg"));
  EXPECT_THAT(rows_after("arm=a seed=3 optimizer.lr=0.002"), ElementsAre("a,3"));
  EXPECT_FALSE(fs::exists(at("s/figures/outcomes.svg")));  // one run has no such figure
  EXPECT_TRUE(fs::exists(at("s/figures/mine.svg")));
  const auto says_why =
      AllOf(HasSubstr("3 earlier cell(s)"), HasSubstr("was run with optimizer.lr"));
  EXPECT_THAT(read("s/report.html"), says_why);
  EXPECT_THAT(shell("tapeformer report s --table t.csv").err, says_why);

  EXPECT_THAT(rows_after("arm=b seed=2"), ElementsAre("a,1", "a,2", "b,1", "b,2"));
  write("text.txt", sample_text(300, 2));
  EXPECT_THAT(rows_after("arm=a seed=4"), ElementsAre("a,4"));
}

TEST_F(Sweeps, SeveralInOneTableKeepTheirArmsAndTheirOwnMeasures) {
  write("s.yaml",
        "base: tiny.yaml\nset: {train.steps: 2}\narms: {my arm: {}, bad: {model.heads: 3}}\ngrid: "
        "{seed: [1]}\n");
  shell(
      "tapeformer sweep s.yaml --out a; tapeformer sweep s.yaml seed=2 --out b;"
      "tapeformer sweep s.yaml 'arm=my arm' data.validation_fraction=0.3 --out c;"
      "tapeformer sweep s.yaml 'arm=my arm' schedule.decay=ramp schedule.ramp_factor=2 "
      "train.steps=150 --out r");
  ASSERT_EQ(shell("tapeformer report a b c r --table t.md --out t.html").status, 0);
  using ::testing::ContainsRegex;
  EXPECT_THAT(
      read("t.md"),
      AllOf(
          HasSubstr("| arm | folder | measured_on | largest_stable_lr | val_loss | seeds |"),
          ContainsRegex(
              R"(my arm \| a \+ b \| validation_fraction [0-9.]+ \|  \| [0-9.]+ ± [0-9.]+ \| 2 )"),
          HasSubstr("| my arm | c | validation_fraction 0.3 |"),
          ContainsRegex(R"(my arm \| r \|  \| ≥ [0-9.]+ \|  \| 1 \| 1 never failed)"),
          HasSubstr("| 0 | 2 failed (")));
  EXPECT_THAT(read("t.html"), AllOf(HasSubstr("With my arm, r, the largest stable"),
                                    HasSubstr("Of 5 runs"), HasSubstr("not ranked")));
}

}  // namespace
}  // namespace tapeformer
