#include <cmath>

#include "autograd/tape.h"
#include "core/backend.h"
#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/engine/cost.h"
#include "train/engine/evaluation.h"
#include "train/models/loading.h"
#include "train/runs/run.h"
#include "train/runs/run_setup.h"

namespace tapeformer {
namespace {

class Training : public FolderTest {
 protected:
  Request config(const Strings& overrides = {}) const { return load_config(file_, overrides); }
  Summary run(const std::string& folder, const Strings& overrides = {},
              int64_t stop_after = INT64_MAX) const {
    return train(config(overrides), {.folder = at(folder), .stop_after = stop_after}).summary;
  }
  // Returns what it says.
  std::string resume(const std::string& folder, const Strings& overrides = {}) const {
    Notes notes;
    const std::string error =
        message_of([&] { train(config(overrides), {.folder = at(folder), .resume = true}); });
    return notes.text + error;
  }
  Tensor weights(const std::string& file) const {
    return load_transformer(open_model(at(file)))->parameters().values();
  }
  RunState state(const std::string& file) const {
    return CheckpointReader(at(file)).header().state;
  }

 private:
  fs::path file_ = write_tiny_config();
};

TEST_F(Training, Learns) {
  const Summary summary = run("a", {"train.steps=150"});
  EXPECT_EQ(summary.status, RunStatus::kCompleted);
  EXPECT_LT(*summary.val_loss, *summary.baseline_loss - 1);
  EXPECT_EQ(read_metrics(at("a")).back().val_loss, read_summary(at("a"))->val_loss);
}

TEST_F(Training, SevenStepsAndThirteenGiveTheBitsOfTwenty) {
  setenv("TAPEFORMER_EMULATE_BF16", "1", 1);
  for (const std::string precision : {"f32", "bf16"}) {
    const Strings set = {"model.dropout=0.2", "train.log_every=1", "train.precision=" + precision,
                         "model.width=64",    "train.threads=2",   "optimizer.lr=1e-3"};
    run(precision + "whole", set);
    EXPECT_EQ(run(precision, set, 7).status, RunStatus::kInterrupted);
    EXPECT_THAT(resume(precision, set), HasSubstr("resuming at step 7"));
    EXPECT_TRUE(read(precision + "/last.ckpt") == read(precision + "whole/last.ckpt"));
    EXPECT_TRUE(read(precision + "/best.ckpt") == read(precision + "whole/best.ckpt"));
    EXPECT_EQ(read_metrics(at(precision)).size(), 20U);
  }
  unsetenv("TAPEFORMER_EMULATE_BF16");
  EXPECT_GT(largest_difference(weights("f32"), weights("bf16")), 0);
  EXPECT_NEAR(*read_summary(at("f32"))->val_loss, *read_summary(at("bf16"))->val_loss, 0.01);
}

TEST_F(Training, TheResolvedConfigRepeatsTheRunAndEvaluationChangesNoWeight) {
  run("a", {"model.dropout=0.1"});
  train(load_config(at("a/config.yaml"), {"train.eval_every=3"}), {at("b")});
  EXPECT_EQ(largest_difference(weights("a/last.ckpt"), weights("b/last.ckpt")), 0);
}

TEST_F(Training, ADamagedCheckpointIsNamedAndTheOneBeforeItServes) {
  run("whole");
  const std::vector<std::function<void(std::string&)>> damages = {
      [](std::string& bytes) { bytes.resize(bytes.size() / 2); },
      [](std::string& bytes) { bytes[bytes.size() - 99] ^= 1; },
      [](std::string& bytes) { bytes[9] ^= 1; }, [](std::string& bytes) { bytes.clear(); }};
  for (const auto& damage : damages) {
    fs::remove_all(at("a"));
    run("a", {}, 12);
    std::string bytes = read("a/last.ckpt");
    damage(bytes);
    write("a/last.ckpt", bytes);
    write("a/last.ckpt.partial", "left by a kill in mid-save");
    EXPECT_THAT(message_of([&] { weights("a/last.ckpt"); }), HasSubstr("last.ckpt is damaged"));
    EXPECT_THAT(resume("a"),
                AllOf(HasSubstr("at step 10 from"), HasSubstr("last.ckpt is damaged")));
    EXPECT_TRUE(read("a/last.ckpt") == read("whole/last.ckpt"));
  }
  write("a/last.ckpt", "x");
  write("a/previous.ckpt", "y");
  EXPECT_THAT(resume("a"), HasSubstr("cannot resume"));
  EXPECT_EQ(read("a/previous.ckpt"), "y");
}

TEST_F(Training, ResumingAppliesOrRefusesEachChangeByName) {
  run("a", {}, 7);
  const std::string saved = read("a/last.ckpt") + read("a/config.yaml");
  EXPECT_THAT(resume("a", {"model.width=32"}), HasSubstr("model.width was 16 and is now 32"));
  EXPECT_THAT(resume("a", {"train.steps=5"}), HasSubstr("is at step 7 already"));
  const std::string other = "data.path=" + write("other.txt", sample_text(300, 2)).string();
  EXPECT_THAT(resume("a", {other}), HasSubstr("the text in data.path"));
  EXPECT_TRUE(read("a/last.ckpt") + read("a/config.yaml") == saved);
  const Tensor before = weights("a/last.ckpt");
  write("other.txt", sample_text());
  EXPECT_THAT(resume("a", {"optimizer.lr=0", other}),
              HasSubstr("optimizer.lr changes from 0.01 to 0.0"));
  EXPECT_EQ(state("a/last.ckpt").step, 20);
  EXPECT_EQ(largest_difference(weights("a/last.ckpt"), before), 0);
}

TEST_F(Training, ResumingNothingStartsAtZeroAndSaysSo) {
  EXPECT_THAT(resume("a"), HasSubstr("starts at step 0"));
  EXPECT_EQ(state("a/last.ckpt").step, 20);
}

TEST_F(Training, AFolderThatHoldsARunOrIsInUseIsRefused) {
  run("a");
  EXPECT_THAT(message_of([&] { run("a"); }), HasSubstr("already holds a run"));
  const FolderLock running(at("a"));
  EXPECT_THAT(resume("a"), HasSubstr("another tapeformer is running"));
}

TEST_F(Training, TheLastStepIsSavedAndTheBestIsKeptApart) {
  std::string backwards = sample_text(20);
  std::ranges::reverse(backwards);
  const Summary summary =
      run("a", {"train.steps=105", "train.eval_every=50", "schedule.decay=constant",
                "data.validation_path=" + write("v.txt", backwards).string()});
  EXPECT_EQ(state("a/last.ckpt").step, 105);
  EXPECT_EQ(state("a/previous.ckpt").step, 100);
  EXPECT_EQ(state("a/best.ckpt").step, 50);
  EXPECT_LT(*summary.val_loss, *summary.at_last_step().val_loss);
}

TEST_F(Training, DivergenceReplacesNoCheckpoint) {
  run("a", {}, 7);
  const std::string saved = read("a/last.ckpt") + read("a/best.ckpt");
  for (const char* rate : {"optimizer.lr=1e30", "optimizer.lr=1e300"}) {
    resume("a", {rate, "train.checkpoint_every=0"});
    EXPECT_EQ(read_summary(at("a"))->status, RunStatus::kDiverged);
    EXPECT_TRUE(read("a/last.ckpt") + read("a/best.ckpt") == saved);
  }
  resume("a", {"optimizer.lr=1e300", "train.checkpoint_every=1"});
  EXPECT_TRUE(read("a/last.ckpt") + read("a/best.ckpt") == saved);
}

TEST_F(Training, MicroBatchesWeighEveryTargetAlike) {
  std::vector<Example> examples(3, {Ids(100, 1), Ids(100, kNoTarget)});
  examples[0].targets[5] = 2;
  std::fill_n(examples[1].targets.begin(), 99, 3);
  const auto step = [&](const std::string& micro_batch, std::span<const Example> batch) {
    RunSetup run = set_up_run(config(
        {"model.context=100", "model.dropout=0.1", "train.micro_batch_size=" + micro_batch}));
    return run.trainer->step(batch);
  };
  const StepResult whole = step("3", examples);
  const StepResult apart = step("1", examples);
  EXPECT_NEAR(whole.loss, apart.loss, 1e-5);
  EXPECT_NEAR(whole.gradient_norm, apart.gradient_norm, 1e-4);
  const StepResult none = step("1", std::span(examples).last(1));
  EXPECT_EQ(none.loss, 0);
  EXPECT_EQ(none.gradient_norm, 0);
  EXPECT_EQ(run("a", {"train.micro_batch_size=1"}, 0).val_loss, run("b", {}, 0).val_loss);
}

TEST_F(Training, ASteadyStepTakesNoMemoryFromTheSystem) {
  const RunSetup run = set_up_run(config({"model.dropout=0.1", "optimizer.name=muon"}));
  int64_t reserved = 0;
  for (int step = 1; step <= 20; ++step) {
    run.trainer->step(run.training->draw(1, step, 4));
    if (step == 3) reserved = backend().pool.reserved_bytes();
  }
  EXPECT_EQ(backend().pool.reserved_bytes(), reserved);
}

// The pool's count is exact and repeats, unlike the resident memory of a process.
TEST_F(Training, TheMemoryEstimateIsNearWhatAStepTakes) {
  setenv("TAPEFORMER_EMULATE_BF16", "1", 1);
  const std::vector<Strings> models = {
      {"model.layers=6"},
      {"train.precision=bf16"},
      {"model.layers=12", "train.recompute=true"},
      {"model.activation=swiglu", "model.qk_norm=head", "model.norm_placement=sandwich"},
      {"model.family=encoder_decoder", "model.norm_placement=post"},
      {"model.residual=mhc"},
      {"model.residual=hc"},
      {"model.norm=dyt", "model.layer_scale=0.1", "model.attention_gate=element"},
      {"model.residual=attention"},
      {"model.experts=4"},
      {"model.layers=8", "train.freeze=[embedding, '*.positions', '*.blocks.[0-3]']"}};
  for (Strings settings : models) {
    settings.insert(settings.begin(),
                    {"model={layers: 4, width: 64, context: 64}", "train.batch_size=16",
                     "train.threads=1", "diagnostics.every=0"});
    backend().pool.release_free_blocks();
    const int64_t before = backend().pool.reserved_bytes();
    const RunSetup run = set_up_run(config(settings));
    Example full{Ids(64, 1), Ids(64, 2)};
    if (run.config.model.source_layers() > 0) full.source = full.tokens;
    for (int step = 0; step < 2; ++step) run.trainer->step(std::vector(16, full));
    const auto measured = static_cast<double>(backend().pool.reserved_bytes() - before);
    EXPECT_NEAR(training_tensor_bytes(run.config, *run.model, run.trainer->precision()) / measured,
                1, 0.15)
        << settings.back();
  }
  unsetenv("TAPEFORMER_EMULATE_BF16");
}

TEST_F(Training, FrequencyLossScoresValidationByTrainingCounts) {
  const RunSetup run =
      set_up_run(config({"model.context=2", "data.path=" + write("t", "aaaab").string(),
                         "data.validation_path=" + write("v", "aabc").string()}));
  EXPECT_NEAR(*run.task->baseline_loss(*run.training, *run.validation, {.examples = INT64_MAX}),
              -std::log(0.75 * 0.25 * 0.25) / 3, 1e-12);
}

TEST_F(Training, AccuracyAndExactMatchAreThoseOfTheLikeliestTokens) {
  const std::string pairs = "[" + write("s", "a\nb\nc\nd\n").string() + "," +
                            write("t", "xy\nyx\nxx\nyy\n").string() + "]";
  const std::string held =
      "[" + at("s").string() + "," + write("v", "xy\nyx\nxx\nyx\n").string() + "]";
  const Summary summary =
      run("a", {"objective.kind=pairs", "data.path=" + pairs, "data.validation_path=" + held,
                "train.steps=150", "model.init=xavier"});
  // It learns its four pairs, and one token of the twelve in those files differs. Validation has
  // only the pair that is new.
  const TaskMetrics last = summary.at_last_step().val_metrics;
  EXPECT_EQ(last.at("accuracy"), 2.0 / 3);
  EXPECT_EQ(last.at("exact_match"), 0);
  EXPECT_EQ(read_metrics(at("a")).back().val_metrics, last);
  const Json all = Json::parse(shell("tapeformer eval a/last.ckpt --data s --target v --json").out);
  EXPECT_EQ(all["accuracy"], 11.0 / 12);
  EXPECT_EQ(all["exact_match"], 0.75);
  // All logits are equal here, which makes only the first token of the vocabulary a right guess.
  EXPECT_LT(run("b", {"model.tie_embeddings=false", "model.zero_init_outputs=true"}, 0)
                .val_metrics.at("accuracy"),
            0.1);
}

TEST_F(Training, TheTokenizerDecidesTheVocabularySoNoRowIsPadding) {
  run("a", {"model.vocab_size=50304"}, 1);
  const StoredModel stored = open_model(at("a"));
  EXPECT_EQ(load_transformer(stored)->parameters().find("embedding.weight").spec().shape[0],
            stored.text_tokenizer().size());
  EXPECT_FALSE(load_transformer(stored)->parameters().find("head.weight"));  // tied: stored once
}

TEST_F(Training, FineTuningTakesArchitectureWeightsAndTokenizerAndMayShortenTheContext) {
  const Summary source = run("a", {"train.steps=100", "model.layers=1"});
  const Strings set = {"init_from=" + at("a/last.ckpt").string(), "data.tokenizer=byte"};
  EXPECT_EQ(run("b", set, 0).val_loss, source.val_loss);
  const Strings shorter = {set[0], "model.context=8"};
  EXPECT_LT(*run("c", shorter, 2).val_loss, *source.baseline_loss - 0.5);
  EXPECT_THAT(resume("c", shorter), HasSubstr("resuming at step 2"));
  EXPECT_THAT(message_of([&] { run("d", {set[0], "model.context=17"}); }), HasSubstr("at most 16"));
}

// Each format version that was ever released has a fixture, which must go on opening.
TEST_F(Training, AVersion1CheckpointOpensWholeAndResumes) {
  const fs::path fixture = fs::path(SOURCE_FOLDER) / "tests/fixtures/version1.ckpt";
  const StoredModel stored = open_model(fixture);
  const Split text = open_data({write("five.txt", sample_text(5))}, stored.config);
  const auto data = task_of(stored)->dataset(text);
  EXPECT_NEAR(evaluate(*load_transformer(stored), *task_of(stored), *data).loss.value(), 1.904345,
              1e-4);
  fs::create_directory(at("a"));
  fs::copy_file(fixture, at("a/last.ckpt"));
  const std::string table = "data.path=" + write("a.csv", "one,two\n1,2\n").string();
  EXPECT_THAT(resume("a", {table}), AllOf(HasSubstr("a.csv"), HasSubstr("init_from")));
  EXPECT_THAT(
      resume("a", {"model.layers=1", "model.width=8", "train.steps=101", "train.eval_windows=256"}),
      HasSubstr("resuming at step 100"));
  EXPECT_EQ(state("a/last.ckpt").step, 101);
}

}  // namespace
}  // namespace tapeformer
