// Objectives that are registered from outside.

#include <fmt/format.h>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/engine/ranks.h"
#include "train/io/json.h"
#include "train/runs/run_folder.h"
#include "train/runs/verdict.h"
#include "train/tapeformer.h"
#include "train/tasks/task.h"

namespace tapeformer {
namespace {

class OwnObjective : public FolderTest {
 protected:
  // The program of tests/examples/own_objectives, which has only the public headers.
  static std::string program(int ranks = 1) {
    if (ranks == 1) return OBJECTIVES_PROGRAM " ";
    return fmt::format(
        "ASAN_OPTIONS=detect_leaks=0 mpirun --allow-run-as-root --oversubscribe --mca pml ob1 "
        "--mca btl self,vader --bind-to none -n {} " OBJECTIVES_PROGRAM " ",
        ranks);
  }

  std::string output_of(const std::string& line) const {
    const Outcome outcome = shell(line);
    EXPECT_EQ(outcome.status, 0) << line << "\n" << outcome.err;
    return outcome.out;
  }

  std::vector<Scalars> logged(const std::string& folder) const {
    std::vector<Scalars> lines;
    for (Metrics line : read_metrics(at(folder))) {
      line.tokens_per_s = 0;
      lines.insert(lines.end(), {training_scalars(line), evaluation_scalars(line)});
    }
    return lines;
  }

  void expect_a_copy_is_the_same(int ranks) const {
    const std::string train =
        program(ranks) +
        "train tiny.yaml train.steps=8 train.eval_every=4 train.log_every=1 diagnostics.every=2 "
        "model.dropout=0.1 objective.z_loss=0.01 train.micro_batch_size=1 train.threads=1 ";
    output_of(train + "--out ours");
    output_of(train + "objective.kind=my_next_token --out copy --stop-after 5");
    output_of(train + "objective.kind=my_next_token --out copy --resume");
    EXPECT_EQ(logged("copy").size(), 16U);
    EXPECT_EQ(logged("copy"), logged("ours"));
    EXPECT_EQ(read("copy/diagnostics.jsonl"), read("ours/diagnostics.jsonl"));
    EXPECT_EQ(read_summary(at("copy"))->baseline_loss, read_summary(at("ours"))->baseline_loss);
    const std::string text = output_of("tapeformer sample ours --tokens 30");
    EXPECT_EQ(output_of(program() + "sample copy --tokens 30"), text);
    EXPECT_EQ(output_of("tapeformer sample copy --tokens 30"), text);
  }

  std::string preference_settings() const {
    std::string rows;
    for (int i = 0; i < 30; ++i) {
      rows +=
          Json{{"prompt", fmt::format("say {}", i * i)}, {"chosen", "yes"}, {"rejected", "no no"}}
              .dump() +
          "\n";
    }
    write("pairs.jsonl", rows);
    return "train tiny.yaml data.path=pairs.jsonl objective.kind=my_dpo objective.beta=0.5 "
           "model.context=64 train.steps=6 train.log_every=1 optimizer.name=sgd optimizer.lr=0.05 "
           "schedule.warmup_steps=0 model.dropout=0.1 train.threads=1 ";
  }

  TrainingResult train_here(const std::string& out, Strings settings) const {
    settings.insert(settings.begin(), {"train.steps=3", "train.log_every=1"});
    return train_model({.config = config,
                        .settings = settings,
                        .out = at(out),
                        .on_message = [](const std::string&) {}});
  }

  const fs::path config = write_tiny_config();
};

TEST_F(OwnObjective, ACopyOfNextTokenGivesTheSameRunAlsoAfterAResume) {
  expect_a_copy_is_the_same(1);
}

TEST_F(OwnObjective, ACopyOfNextTokenGivesTheSameRunOnTwoRanks) {
  if (Job::library() == "none") GTEST_SKIP() << "this build has no MPI";
  expect_a_copy_is_the_same(2);
}

// At this width each block's gradients set off as soon as they seem complete.
TEST_F(OwnObjective, TwoPassesInALossLearnTheSameOnTwoRanksAndInMicroBatches) {
  if (Job::library() == "none") GTEST_SKIP() << "this build has no MPI";
  const std::string train = preference_settings() + "model.ffn_width=8200 train.steps=3 ";
  output_of(program() + train + "--out one");
  output_of(program(2) + train + "train.micro_batch_size=1 --out two");
  const std::vector<Metrics> one = read_metrics(at("one")), two = read_metrics(at("two"));
  ASSERT_EQ(two.size(), 3U);
  for (size_t i = 0; i < one.size(); ++i) {
    EXPECT_NEAR(two[i].loss, one[i].loss, 1e-4);
    EXPECT_NEAR(two[i].grad_norm, one[i].grad_norm, 1e-3 * one[i].grad_norm);
  }
  EXPECT_NEAR(two[2].val_metrics.at("margin"), one[2].val_metrics.at("margin"), 1e-3);
}

TEST_F(OwnObjective, AProgramThatLacksItUsesItsModelsAsTheBases) {
  output_of(program() + preference_settings() + "--out dpo");
  const Summary summary = *read_summary(at("dpo"));
  EXPECT_EQ(verdict_of(summary), RunOutcome::kTrained);
  EXPECT_EQ(summary.loss_of, "my_dpo");
  EXPECT_THAT(output_of(program() + "eval dpo --json"),
              AllOf(HasSubstr("margin"), Not(HasSubstr("perplexity"))));
  EXPECT_THAT(output_of("tapeformer info dpo"), HasSubstr("arameters"));
  output_of("tapeformer export dpo --format hf --out hf");
  EXPECT_THAT(read("hf/config.json"), HasSubstr(R"("kind": "pairs")"));
  output_of("tapeformer train tiny.yaml train.steps=2 --out plain");
  EXPECT_THAT(output_of("tapeformer report dpo plain --out both.html && cat both.html"),
              HasSubstr("are not ranked"));
  EXPECT_THAT(shell("tapeformer train tiny.yaml init_from=dpo --out more").err,
              HasSubstr("Register it, or set objective.kind, such as to pairs"));
}

// It weighs each row by its loss over the step's mean loss, which only the whole step tells.
class Relative : public Task {
 public:
  using Task::Task;

  void prepare_step(const Transformer& model, Step& step) const override {
    const Var rows(
        step.gather([&](const Batch& batch) { return sum(log_probs(model, batch), -1).value(); }));
    step.values["weights"] = (rows / mean(rows)).value();
  }
  Loss loss(const Transformer& model, const Batch& batch) const override {
    const int64_t first = batch.examples.data() - batch.step->examples.data();
    const Var weights =
        slice(Var(batch.step->values.at("weights")), 0, first, first + std::ssize(batch.examples));
    return {-sum(log_probs(model, batch), -1) * weights * weights *
                static_cast<float>(key<double>("scale")),
            {{"weight", mean_of(weights)}}};
  }
};

TEST_F(OwnObjective, ItMayLookAtTheWholeStepAndIsScoredBesideItsBase) {
  register_task({.name = "relative",
                 .base = "next_token",
                 .keys = {{"scale", 1.0}, {"unused", 1}},
                 .make = construct<Relative>});
  train_here("whole", {"objective.kind=relative", "objective.scale=2"});
  train_here("parts", {"objective.kind=relative", "objective.scale=2", "train.micro_batch_size=1"});
  const Metrics whole = read_metrics(at("whole")).back(), parts = read_metrics(at("parts")).back();
  EXPECT_NEAR(parts.loss, whole.loss, 1e-4);
  EXPECT_NEAR(parts.grad_norm, whole.grad_norm, 1e-4);
  EXPECT_NEAR(whole.val_metrics.at("objective"), 2 * *whole.val_loss, 0.2);
  EXPECT_NEAR(whole.val_metrics.at("weight"), 1, 1e-5);
  EXPECT_THAT(read("whole/metrics.jsonl"), HasSubstr(R"("weight":)"));

  for (const std::string key : {"objective.z_loss", "objective.mask_rate", "objective.unused"}) {
    const std::string setting = key + (key.ends_with("unused") ? "=2" : "=0.25");
    EXPECT_THAT(message_of([&] {
                  train_here("no", {"objective.kind=relative", setting});
                }),
                HasSubstr("relative never reads " + key));
  }
  EXPECT_FALSE(fs::exists(at("no")));
}

TEST_F(OwnObjective, OneThatOverridesNothingIsItsBase) {
  register_task({.name = "plain", .base = "masked", .make = construct<Task>});
  Strings settings = {"model.family=encoder", "objective.mask_rate=0.3", "objective.z_loss=0.1"};
  train_here("base", settings);
  settings.emplace_back("objective.kind=plain");
  train_here("own", settings);
  EXPECT_EQ(logged("own"), logged("base"));
}

TEST(RegisterTask, RefusesWhatCouldNeverWork) {
  const auto refusal = [](TaskKind kind) {
    kind.make = construct<Task>;
    return message_of([&] { register_task(kind); });
  };
  EXPECT_THAT(refusal({.name = "DPO", .base = "chat"}), HasSubstr("in lower case"));
  EXPECT_THAT(refusal({.name = "chat", .base = "chat"}), HasSubstr("is built in"));
  EXPECT_THAT(refusal({.name = "mine"}), HasSubstr("must be one of next_token, "));
  EXPECT_THAT(refusal({.name = "mine", .base = "chta"}), HasSubstr("and not 'chta'"));
  EXPECT_THAT(refusal({.name = "mine", .base = "tag", .columns = {"a"}}),
              HasSubstr("reads its own"));
  EXPECT_THAT(refusal({.name = "mine", .base = "chat", .keys = {{"z_loss", 0.1}}}),
              HasSubstr("objective.z_loss is built in"));
}

}  // namespace
}  // namespace tapeformer
