// A run's scores are those of the model that it gives, and its verdict is relative to guessing.

#include <fmt/format.h>

#include <numbers>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/engine/model_scores.h"
#include "train/io/text.h"
#include "train/lab/report.h"

namespace tapeformer {
namespace {

TEST(Verdicts, AreSharesOfWhatGuessingScores) {
  struct Case {
    const char* what;
    double guessing, validation, training;
    const char* verdict;
    double guessed_accuracy = NAN, accuracy = NAN;
    int64_t best_step = 10;
  };
  const std::vector<Case> cases = {
      {"characters", 3.35, 2.82, 2.8, "trained"},
      {"characters, barely", 3.32, 3.2, 3.2, "stalled"},
      {"a large vocabulary, barely", 7.5, 7.2, 7.2, "stalled"},
      {"a regression from 0 to 1", 0.0667, 0.0005, 0.0004, "trained"},
      {"a regression on prices", 4e6, 3.9e6, 3.9e6, "stalled"},
      {"a memorised regression", 0.0667, 0.06, 0.001, "overfit"},
      {"a rare class, found under label smoothing", 0.031, 0.052, 0.051, "trained", 0.995, 1},
      {"a rare class, never named", 0.031, 0.07, 0.07, "stalled", 0.995, 0.995},
      {"one class only", 0, 0.05, 0.05, "stalled", 1, 1},
      {"an embedder with one vector", 4.16, 4.16, 4.16, "stalled"},
      {"a fine-tune that did harm", 7.5, 3.5, 3.4, "stalled", NAN, NAN, 0}};
  for (const Case& each : cases) {
    const Summary summary{.status = RunStatus::kCompleted,
                          .val_loss = each.validation,
                          .val_metrics = {{"accuracy", each.accuracy}},
                          .train_metrics = {{"loss", each.training}},
                          .best_step = each.best_step,
                          .baseline_loss = each.guessing,
                          .baseline_accuracy = each.guessed_accuracy};
    EXPECT_STREQ(name_of(verdict_of(summary)), each.verdict) << each.what;
  }
}

TEST(Verdicts, ALossThatBlowsUpHasDivergedThoughItIsFinite) {
  const auto verdict = [](double first, double training, double validation) {
    return verdict_of({.status = RunStatus::kCompleted,
                       .val_loss = validation,
                       .train_metrics = {{"loss", training}},
                       .baseline_loss = 3.1,
                       .first_loss = first});
  };
  EXPECT_EQ(verdict(4.6, 109, 107), RunOutcome::kDiverged);
  EXPECT_EQ(verdict(11, 11, 11), RunOutcome::kStalled);
  EXPECT_EQ(verdict(1, 3.1, 3.1), RunOutcome::kStalled);
  EXPECT_EQ(verdict(4.6, 0.1, 12), RunOutcome::kOverfit);
}

class Scores : public FolderTest {
 protected:
  Scores() {
    std::string backwards = sample_text(60);
    std::ranges::reverse(backwards);
    write("backwards.txt", backwards);
  }
  Summary run(const std::string& folder, const Strings& overrides, int64_t stop_after = INT64_MAX) {
    train(load_config(file_, overrides),
          {.folder = at(folder), .resume = true, .stop_after = stop_after});
    return *read_summary(at(folder));
  }
  OrderedJson evaluated(const std::string& model) const {
    return evaluate_model(Model(open_model(at(model))));
  }
  std::string path(const std::string& key, const std::string& file) const {
    return key + "=" + at(file).string();
  }

 private:
  fs::path file_ = write_tiny_config();
};

// The validation text runs backwards, so training soon makes its score worse.
TEST_F(Scores, TheSummaryScoresWhatEvalScoresHoweverTheRunEnds) {
  setenv("TAPEFORMER_EMULATE_BF16", "1", 1);
  Strings settings = {"train={steps: 70, eval_every: 10, precision: bf16}",
                      "schedule.decay=constant", path("data.validation_path", "backwards.txt")};
  const auto expect_same_as_eval = [&](const Summary& summary, RunStatus status) {
    EXPECT_EQ(summary.status, status);
    EXPECT_NEAR(summary.val_loss.value(), evaluated("a")["loss"], 1e-6);
    EXPECT_NEAR(summary.val_metrics.at("bits_per_byte"), evaluated("a")["bits_per_byte"], 1e-6);
    if (status == RunStatus::kDiverged) return;
    EXPECT_NEAR(summary.at_last_step().val_loss.value(), evaluated("a/last.ckpt")["loss"], 1e-6);
  };
  expect_same_as_eval(run("a", settings, 4), RunStatus::kInterrupted);  // with no best.ckpt yet
  expect_same_as_eval(run("a", settings, 55), RunStatus::kInterrupted);
  const Summary whole = run("a", settings);
  expect_same_as_eval(whole, RunStatus::kCompleted);
  EXPECT_LT(*whole.val_loss, *whole.at_last_step().val_loss - 0.05);
  settings.insert(settings.end(), {"train.steps=80", "optimizer.lr=1e30"});
  expect_same_as_eval(run("a", settings), RunStatus::kDiverged);
  unsetenv("TAPEFORMER_EMULATE_BF16");
}

TEST_F(Scores, AFineTuneThatDoesHarmGivesItsStartButAnEarlyStopGivesItsLastStep) {
  const Summary base = run("base", {"train.steps=80"});
  write("valid.txt", sample_text(20, 2));
  for (const std::string rank : {"0", "2"}) {
    const Strings harmful = {path("init_from", "base"), path("data.path", "backwards.txt"),
                             path("data.validation_path", "valid.txt"), "lora.rank=" + rank,
                             "train.eval_windows=64"};
    const double start = run("start" + rank, harmful, 0).val_loss.value();
    EXPECT_NEAR(start, *base.val_loss, 0.2);
    EXPECT_FALSE(run(rank, harmful, 3).best_step);
    EXPECT_GT(std::abs(evaluated(rank)["loss"].get<double>() - start), 1e-4);
    const Summary summary = run(rank, harmful);
    EXPECT_EQ(summary.best_step, 0);
    EXPECT_NEAR(evaluated(rank)["loss"], start, 1e-5);
    EXPECT_NE(verdict_of(summary), RunOutcome::kTrained);
    EXPECT_FALSE(fs::exists(at(rank) / "start.ckpt"));
  }
}

// The one fixed window is the validation text's first, which alone runs backwards.
TEST_F(Scores, TheWholeSplitOverrulesASampleThatMisleads) {
  write("valid.txt", read("backwards.txt").substr(0, 17) + sample_text(20, 2));
  const Strings settings = {"train={steps: 70, eval_every: 10, eval_windows: 1}",
                            "schedule.decay=constant", path("data.validation_path", "valid.txt")};
  ASSERT_LT(run("a", settings, 60).best_step, 60);
  const Summary summary = run("a", settings);
  EXPECT_EQ(summary.best_step, 70);
  EXPECT_EQ(evaluated("a"), evaluated("a/last.ckpt"));
  EXPECT_NEAR(summary.val_loss.value(), evaluated("a")["loss"], 1e-6);
}

TEST_F(Scores, TheNextEvaluationReplacesABestCheckpointThatWasDeleted) {
  const Strings worsening = {"train={steps: 70, eval_every: 10}", "schedule.decay=constant",
                             path("data.validation_path", "backwards.txt")};
  ASSERT_LT(run("a", worsening, 60).best_step, 60);
  fs::remove(at("a/best.ckpt"));
  EXPECT_EQ(run("a", worsening).best_step, 70);
}

// A model whose logits are all 0 spends log2(vocabulary) bits on each token but the first.
TEST_F(Scores, BitsPerByteAreThoseOfTheFilesBytes) {
  const std::string text = "Ünïcode and plain words, " + sample_text(40);
  write("valid.txt", text);
  for (const std::string tokenizer : {"char", "byte", "bpe", "word"}) {
    const Summary summary =
        run(tokenizer,
            {"data.tokenizer=" + tokenizer, "data.vocab_size=280", "model.tie_embeddings=false",
             "model.zero_init_outputs=true", path("data.validation_path", "valid.txt")},
            0);
    const Tokenizer own = set_up_run(load_config(at(tokenizer) / "config.yaml")).task->tokenizer();
    const double bits = std::log2(own.size()) * static_cast<double>(own.encode(text).size() - 1);
    EXPECT_NEAR(summary.val_metrics.at("bits_per_byte") * static_cast<double>(text.size()) / bits,
                1, 0.02)
        << tokenizer;
  }
}

RunRecord record_of(const std::string& name, const Strings& settings, double loss,
                    std::optional<double> bits_per_byte) {
  RunRecord run{
      .summary =
          Summary{.status = RunStatus::kCompleted, .val_loss = loss, .baseline_loss = 2 * loss},
      .values = {name}};
  apply_settings(parse_overrides(settings), run.config);
  if (bits_per_byte) run.summary->val_metrics["bits_per_byte"] = *bits_per_byte;
  return run;
}

TEST(Rankings, UseAMeasureThatTheRunsShare) {
  struct Case {
    Strings first, second;
    std::optional<double> first_bits, second_bits;
    const char *finding, *unit;
  };
  // The first run's loss is 1, and the second's 2.
  const Strings labels = {"model.labels=[a, b]", "objective.kind=classify", "model.pooling=last"};
  const Strings score = {"model.labels=score", "objective.kind=classify", "model.pooling=last"};
  Strings by_word = labels;
  by_word.emplace_back("data.tokenizer=word");
  const std::vector<Case> cases = {
      {{}, {}, 1.4, 2.8, "is 1.000, with first", "nats"},
      {{}, {"data.tokenizer=bpe"}, 1.4, 0.8, "is 0.800, with second", "bits per byte"},
      {{"init_from=hf:a/b"}, {"init_from=hf:c/d"}, 1.4, 0.8, "0.800, with second", "bits per byte"},
      {labels, by_word, {}, {}, "is 1.000, with first", "nats"},
      {score, score, {}, {}, "is 1.000, with first", "squared error"},
      {{"data.path=a.txt"}, {"data.path=b.txt"}, 1.4, 2.8, "not ranked", "nats"},
      {{}, {"model.family=encoder"}, 1.4, 2.8, "not ranked", "nats"}};
  for (const Case& each : cases) {
    const Study study({"arm"}, {record_of("first", each.first, 1, each.first_bits),
                                record_of("second", each.second, 2, each.second_bits)});
    EXPECT_THAT(findings(study), ::testing::Contains(HasSubstr(each.finding)));
    EXPECT_EQ(study.unit, each.unit);
  }
}

TEST_F(Scores, ASweepGivesBitsPerByteAndNamesItsStatistic) {
  write("s.yaml", "base: tiny.yaml\ngrid: {data.tokenizer: [char, word], seed: [1, 2]}");
  EXPECT_THAT(shell("tapeformer sweep s.yaml --out s").out, HasSubstr("val_bits_per_byte ± s.d."));
  const fs::path cell = at("s/tokenizer=char,seed=1");
  const double bits = read_summary(cell)->val_metrics.at("bits_per_byte");
  EXPECT_NEAR(bits, *read_summary(cell)->val_loss / std::numbers::ln2, 1e-9);
  EXPECT_EQ(read_metrics(cell).back().val_metrics.at("bits_per_byte"), bits);
  EXPECT_THAT(split_lines(read("s/results.csv"))[1], ::testing::EndsWith(fmt::format(",{}", bits)));
  EXPECT_THAT(read("s/report.html"),
              AllOf(HasSubstr("standard deviation"), HasSubstr("loss (bits per byte)"),
                    Not(HasSubstr("loss (nats)"))));
}

}  // namespace
}  // namespace tapeformer
