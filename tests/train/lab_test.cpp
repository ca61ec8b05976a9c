#include <cmath>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/io/json.h"
#include "train/io/text.h"
#include "train/lab/first_fault.h"
#include "train/lab/inspection.h"
#include "train/lab/plot/figures.h"
#include "train/lab/probe.h"
#include "train/lab/report.h"
#include "train/lab/sweep_file.h"
#include "train/runs/run.h"
#include "train/runs/run_setup.h"

namespace tapeformer {
namespace {

class Lab : public FolderTest {
 protected:
  Request config(const Strings& overrides) const { return load_config(file_, overrides); }
  static Request signal(const Strings& overrides) {
    return load_config(fs::path(SOURCE_FOLDER) / "configs/experiments/signal.yaml", overrides);
  }

 private:
  fs::path file_ = write_tiny_config();
};

// The figures are PyTorch's, as the mean of 32 seeds.
TEST_F(Lab, TheProbeFindsTheKnownSignalAtEightLayers) {
  const ProbeResult pre = probe(signal({"model.layers=8"}), 8);
  const ProbeResult post = probe(signal({"model.layers=8", "model.norm_placement=post"}), 8);
  EXPECT_NEAR(pre.cosine.mean, 0.779, 0.03);
  EXPECT_NEAR(post.cosine.mean, 0.725, 0.03);
  EXPECT_NEAR(pre.norm_growth.mean, 1.29, 0.07);
  EXPECT_NEAR(post.norm_growth.mean, 1.01, 0.02);
  EXPECT_GT(pre.cosine.deviation, 0);
  EXPECT_NEAR(
      probe(signal({"model.zero_init_outputs=true", "model.bias=false"}), 2).token_similarity.mean,
      0, 0.02);
}

TEST_F(Lab, TheLastGradientFallsWithDepthUnderPreNormOnly) {
  const auto ratio = [](const std::string& placement) {
    const auto at_depth = [&](const std::string& layers) {
      return probe(signal({"model.init=xavier", placement, layers}), 3).last_ffn_gradient.mean;
    };
    return at_depth("model.layers=24") / at_depth("model.layers=6");
  };
  EXPECT_LT(ratio("model.norm_placement=pre"), 0.7);
  EXPECT_NEAR(ratio("model.norm_placement=post"), 1, 0.25);
}

TEST_F(Lab, DiagnosticsChangeNoTrainedBitAndSurviveAResume) {
  const Strings watched = {"diagnostics.every=2", "model.dropout=0.1"};
  train(config({"diagnostics.every=0", "model.dropout=0.1"}), {at("off")});
  train(config(watched), {at("on")});
  EXPECT_EQ(
      largest_difference(load_transformer(open_model(at("off/last.ckpt")))->parameters().values(),
                         load_transformer(open_model(at("on/last.ckpt")))->parameters().values()),
      0);
  train(config(watched), {.folder = at("resumed"), .stop_after = 7});
  train(config(watched), {.folder = at("resumed"), .resume = true});
  EXPECT_EQ(read("resumed/diagnostics.jsonl"), read("on/diagnostics.jsonl"));
  const std::vector<Diagnostics> lines = read_diagnostics(at("on"));
  ASSERT_EQ(lines.size(), 11U);
  EXPECT_GT(lines.back().output_change, 2 * lines.front().output_change);
}

TEST_F(Lab, DiagnosticsHaveTheValuesThatAKnownModelGives) {
  const RunSetup run = set_up_run(config(
      {"model.norm_placement=post", "model.tie_embeddings=false", "model.zero_init_outputs=true",
       "model.attention_scale=1e-9", "model.norm_eps=1e-12", "train.micro_batch_size=2"}));
  shake(run.model->parameters(), 1, 1e-6F);
  const std::vector<Example> examples = {{{1, 2, 3}, {1, 2, 3}}, {{4}, {4}}, {{5, 6}, {5, 6}}};
  Diagnostics seen;
  diagnosed_step(*run.trainer, *run.model, examples, seen);
  // Even attention over 1, 2, 3; 1; and 1, 2 keys. Padding is not counted.
  EXPECT_NEAR(seen.layers[kEntropy][1], std::log(2.0 * 3 * 2) / 6, 1e-5);
  EXPECT_NEAR(seen.layers[kLargestLogit][0], 0, 1e-6);
  EXPECT_NEAR(seen.layers[kStreamRms][0], 1, 1e-4);
  EXPECT_NEAR(seen.layers[kBranchRatio][1], 0, 1e-4);
  EXPECT_NEAR(seen.log_z, std::log(run.task->tokenizer().size()), 1e-4);
}

TEST_F(Lab, UnderPlainSgdTheUpdateIsTheRateTimesTheGradient) {
  const RunSetup run =
      set_up_run(config({"optimizer={name: sgd, lr: 0.5, weight_decay: 0, clip_norm: 0}",
                         "schedule.warmup_steps=0"}));
  double weights = 0;
  for (const Parameter& parameter : run.model->parameters().all()) {
    if (!parameter.spec().name.starts_with("decoder.blocks.1.")) continue;
    for (const float value : parameter.var().value().floats()) weights = std::hypot(weights, value);
  }
  Diagnostics seen;
  diagnosed_step(*run.trainer, *run.model, run.training->draw(1, 1, 4), seen);
  EXPECT_GT(seen.layers[kGradientNorm][1], 0.01);
  EXPECT_NEAR(seen.layers[kUpdateRatio][1], 0.5 * seen.layers[kGradientNorm][1] / weights, 1e-6);
}

TEST_F(Lab, TheContributionsAddUpToTheLogit) {
  const std::vector<Strings> models = {
      {"model.init=fan_in"},
      {"model.norm_placement=sandwich", "model.norm=rmsnorm", "model.kv_heads=1"},
      {"model.norm_placement=output", "model.head_bias=true", "model.tie_embeddings=false"},
      {"model.final_norm=false", "model.embedding_norm=true"},
      {"model.base_width=8", "model.base_layers=1"},
      {"model.norm_placement=none"},
      {"model.norm_placement=scaled", "model.layer_scale=0.5", "model.attention_gate=head"},
      {"model.family=encoder_decoder"}};
  for (const Strings& settings : models) {
    fs::remove_all(at("a"));
    train(config(settings), {at("a")});
    const Inspection result = inspect(open_model(at("a")), "The cat se", {"e"});
    EXPECT_NEAR(result.sum_of_parts(), result.logit, 1e-4) << settings[0];
    EXPECT_GE(result.parts.size(), 8U);
    EXPECT_NEAR(sum(Var(result.attention[0].probabilities)).value().item(),
                2.0 * std::ssize(result.tokens), 1e-4);
  }
  train(config({"model.norm_placement=post"}), {at("post")});
  const Inspection post = inspect(open_model(at("post")), "The");
  EXPECT_THAT(post.why_no_sum, HasSubstr("not a sum"));
  EXPECT_EQ(post.guesses.back().back().token, post.answer);
}

TEST(TensorBoard, WritesAKnownRecord) {
  using namespace std::string_literals;
  const std::string event =
      "\x09\0\0\0\0\0\0\0\0\x10\x01\x2a\x0d\x0a\x0b\x0a\x04loss\x15\0\0\0\x3f"s;
  EXPECT_EQ(event_record(event),
            "\x1a\0\0\0\0\0\0\0\x12\x9b\xd8\x2d"s + event + "\xba\x9e\xd7\xaa");
}

TEST(Figures, AValueThatIsNotFiniteLeavesAGap) {
  const auto lines = [](double middle) {
    const std::string svg =
        draw(LineChart{"t", "x", "y", {{"", {{1, 1}, {2, 2}, {3, middle}, {4, 1}, {5, 2}}}}});
    EXPECT_THAT(svg, AllOf(Not(HasSubstr("nan")), Not(HasSubstr("inf"))));
    int count = 0;
    for (size_t i = svg.find("fill=\"none\""); i != std::string::npos;
         i = svg.find("fill=\"none\"", i + 1))
      ++count;
    return count;
  };
  EXPECT_EQ(lines(3), 1);
  EXPECT_EQ(lines(NAN), 2);
  EXPECT_EQ(lines(INFINITY), 2);
}

TEST(Figures, AnAxisCanReachZeroAndALegendNamesOnlyLinesThatShow) {
  LineChart chart{"t", "x", "y", {{"drawn", {{1, 5}, {2, 6}}}, {"empty"}, {"lost", {{1, NAN}}}}};
  EXPECT_THAT(draw(chart), AllOf(HasSubstr(">drawn<"), Not(HasSubstr("empty")),
                                 Not(HasSubstr("lost")), Not(HasSubstr(">0<"))));
  chart.logarithmic_y = chart.shows_zero = true;
  EXPECT_THAT(draw(chart), HasSubstr(">0<"));
}

TEST(Figures, WideLettersGetMoreRoomInALegend) {
  const auto place_after = [](const std::string& name) {
    const std::string svg = draw(LineChart{"t", "x", "y", {{name, {{1, 1}}}, {"next", {{1, 2}}}}});
    return std::stod(svg.substr(svg.rfind("<text x=") + 9));
  };
  EXPECT_GT(place_after("<W#M>"), place_after("lilil") + 25);
}

TEST(Tables, TextStaysTextInCsv) {
  EXPECT_EQ(format_csv({{"=cmd()", "-1.5", "a,\"b\"", "-x", "plain"}}),
            "\"'=cmd()\",-1.5,\"a,\"\"b\"\"\",\"'-x\",plain\n");
}

TEST(Tables, GreekIsMathematicsInLatex) {
  EXPECT_THAT(format_latex({{"α ≤ 2Δ"}}), HasSubstr(R"($\alpha$ $\leq$ 2$\Delta$)"));
}

TEST(Study, ClassifiesRunsAndMeasuresSensitivity) {
  const auto run = [](const std::string& rate, double loss) {
    const RunStatus status = std::isnan(loss) ? RunStatus::kDiverged : RunStatus::kCompleted;
    return RunRecord{.summary = Summary{.status = status, .val_loss = loss, .baseline_loss = 3.3},
                     .metrics = {{1, 4.0}},
                     .values = {"post", rate}};
  };
  const Study study({"model.norm_placement", "optimizer.lr"},
                    {run("1", 2.0), run("2", 3.25), run("3", 9.0), run("4", NAN)});
  ASSERT_THAT(study.learning_rate_sensitivity(), ElementsAre(::testing::Key("post")));
  EXPECT_EQ(study.learning_rate_sensitivity()[0].second.mean, (0 + 1.25 + 2 + 2) / 4);
  EXPECT_THAT(findings(study),
              ::testing::IsSupersetOf({HasSubstr("Of 4 runs, 1 trained, 2 stalled, 1 diverged."),
                                       HasSubstr("With post, lr 2, training stalled in 1 of 1"),
                                       HasSubstr("from 1 seed, and the init is gpt2")}));
}

TEST_F(Lab, ASweepGoesOnPastAFailureAndContinuesWhereItStopped) {
  write("s.yaml",
        "base: tiny.yaml\nset: {train.steps: 40}\ngrid:\n  model.heads: [3, 2]\n"
        "  optimizer.lr: [0, 0.01, 1e30]\n  optimizer.betas: [[0.9, 0.99]]\n  seed: [1, 2]\n");
  const Outcome first = shell("tapeformer sweep s.yaml seed=5 --out s");
  EXPECT_EQ(first.status, 1);
  EXPECT_THAT(first.err, HasSubstr("model.heads (3) does not divide"));
  const Strings rows = split_lines(read("s/results.csv"));
  ASSERT_THAT(rows, ElementsAre("model.heads,optimizer.lr,optimizer.betas,seed,val_loss,outcome,"
                                "folder,parameters,tokens,flops,seconds,val_bits_per_byte",
                                HasSubstr("failed"), HasSubstr("failed"),
                                HasSubstr("3,1e30,\"[0.9, 0.99]\",5,,failed"), HasSubstr("stalled"),
                                HasSubstr("trained"), HasSubstr("diverged")));
  // Cells of one seed start from the same weights and the same batch.
  const auto folder = [&](size_t row) {
    const size_t start = rows[row].find("heads=");
    return at("s/" + rows[row].substr(start, rows[row].rfind('"') - start));
  };
  EXPECT_EQ(read_metrics(folder(4))[0].loss, read_metrics(folder(5))[0].loss);

  fs::remove(folder(5) / "summary.json");
  fs::remove(folder(5) / "last.ckpt");
  const Outcome again = shell("tapeformer sweep s.yaml seed=5 model.heads=2 --out s");
  EXPECT_EQ(again.status, 0);
  EXPECT_THAT(again.err, HasSubstr("1 of 3 cells to run"));
  const std::string untimed = rows[5].substr(0, rows[5].rfind(',', rows[5].rfind(',') - 1));
  EXPECT_THAT(split_lines(read("s/results.csv")),
              ElementsAre(rows[0], rows[4], ::testing::StartsWith(untimed), rows[6]));
  EXPECT_THAT(shell("tapeformer sweep s.yaml seed=5 train.steps=9 --out s").err,
              HasSubstr("was run with train.steps: 40"));
  EXPECT_EQ(shell("tapeformer sweep s.yaml model.widht=9 --out t").status, 2);
  EXPECT_EQ(shell("tapeformer sweep s.yaml data.path=gone.txt --out t").status, 2);
  EXPECT_EQ(shell("tapeformer sweep s.yaml model.heads=3 --out t").status, 2);
  EXPECT_FALSE(fs::exists(at("t")));
  write("text.txt", sample_text(300, 2));
  EXPECT_THAT(shell("tapeformer sweep s.yaml seed=5 --out s").err,
              HasSubstr("the text in data.path has changed"));
}

TEST_F(Lab, AnArmMayHaveAnyNameButNoKeyOfTheGrid) {
  const fs::path file =
      write("s.yaml", "arms: {lr 0.1: {optimizer: {lr: 0.1}}, v1.0: {}}\ngrid: {seed: [4]}");
  const SweepPlan plan = read_sweep(file, {});
  EXPECT_THAT(plan.cells[0].values, ElementsAre("lr 0.1", "4"));
  EXPECT_EQ(plan.cells[0].config.optimizer.lr, 0.1);
  EXPECT_THAT(plan.cells[1].values, ElementsAre("v1.0", "4"));
  EXPECT_THAT(message_of([&] { read_sweep(file, {"grid.optimizer.lr=[1]"}); }),
              HasSubstr("would undo"));
}

TEST_F(Lab, ASignalStopsASweepAfterItsCellsSave) {
  write("s.yaml",
        "base: tiny.yaml\nset: {train.steps: 1e9, train.eval_every: 0}\ngrid: {seed: [1]}\n");
  const Outcome outcome = shell(
      "tapeformer sweep s.yaml --out s &\n"
      "while kill -0 $! && [ ! -s s/seed=1/metrics.jsonl ]; do sleep 0.02; done; kill $!; wait $!");
  EXPECT_EQ(outcome.status, 143) << outcome.err;
  EXPECT_TRUE(fs::exists(at("s/seed=1/last.ckpt")));
  EXPECT_THAT(read("s/results.csv"), HasSubstr("unfinished"));
}

TEST(Faults, OneThatPassedIsNotBlamed) {
  RunRecord run{
      .summary = Summary{.status = RunStatus::kCompleted, .val_loss = 3.3, .baseline_loss = 3.3}};
  const auto measure = [&](double similarity) {
    Diagnostics line{std::ssize(run.diagnostics) + 1};
    line.layers.fill({0.1});
    line.layers[kTokenSimilarity] = {similarity};
    run.diagnostics.push_back(line);
  };
  for (const double similarity : {0.2, 1.0, 1.0, 0.9, 0.8}) measure(similarity);
  EXPECT_FALSE(first_fault(run));
  EXPECT_THAT(describe_fault(run), HasSubstr("it recovered: from step 4 on"));
  for (const double similarity : {1.0, 1.0}) measure(similarity);
  EXPECT_EQ(first_fault(run).value().step, 6);
}

TEST_F(Lab, ADivergedRunShowsItsLastStepsAndNoFalseMeasure) {
  const Summary summary =
      train(config({"model.norm_placement=none", "optimizer={name: sgd, lr: 30, clip_norm: 0}",
                    "schedule.warmup_steps=0", "train.log_every=50", "train.eval_every=0",
                    "diagnostics.every=50"}),
            {at("a")})
          .summary;
  ASSERT_EQ(summary.status, RunStatus::kDiverged);
  ASSERT_GT(summary.steps, 2);
  EXPECT_EQ(std::ssize(read_metrics(at("a"))), summary.steps);
  const Diagnostics last = read_diagnostics(at("a")).back();
  EXPECT_THAT(last.layers[kUpdateRatio], ::testing::Each(::testing::IsNan()));
  EXPECT_TRUE(std::isnan(last.layers[kLargestLogit].back()));
  EXPECT_THAT(write_report({at("a")}, {}, {}).html(),
              AllOf(HasSubstr("A cross there marks"), HasSubstr("loss (nats), log scale")));
}

TEST_F(Lab, LayersScoresTheNearestCountOfWindows) {
  const Request request = config({});
  train(request, {at("a")});
  const int64_t tokens = request.model.context + 3;
  const Outcome outcome = shell(fmt::format("tapeformer layers a --json --tokens {}", tokens));
  EXPECT_EQ(Json::parse(outcome.out)["examples"], 1);
}

}  // namespace
}  // namespace tapeformer
