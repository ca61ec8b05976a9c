// Several ranks on this one host, through the real launcher.

#include "train/engine/ranks.h"

#include <fmt/format.h>

#include "core/machine.h"
#include "tests/support.h"
#include "train/io/text.h"
#include "train/models/loading.h"
#include "train/runs/run_folder.h"

namespace tapeformer {
namespace {

TEST(Ranks, SharesCoverTheBatchEvenlyAndTheLeaderAlwaysHasOne) {
  for (int count = 1; count <= 7; ++count) {
    for (int64_t rows = 1; rows <= 20; ++rows) {
      int64_t covered = 0;
      for (Ranks ranks{0, count}; ranks.index < count; ++ranks.index) {
        ASSERT_EQ(ranks.first_of(rows), covered);
        const int64_t share = ranks.first_of(rows, 1) - covered;
        ASSERT_TRUE(share == (rows + count - 1) / count ||
                    (!ranks.leads() && share == rows / count));
        covered += share;
      }
      ASSERT_EQ(covered, rows);
    }
  }
}

class Launched : public FolderTest {
 protected:
  void SetUp() override {
    if (Job::library() == "none") GTEST_SKIP() << "this build has no MPI";
    write_tiny_config();
  }

  // Open MPI does not free all that it allocates.
  static std::string on(int ranks, const std::string& binding = "none") {
    return fmt::format(
        "ASAN_OPTIONS=detect_leaks=0 mpirun --allow-run-as-root --oversubscribe --mca pml ob1 "
        "--mca btl self,vader --bind-to {} -n {} tapeformer ",
        binding, ranks);
  }

  // Returns what it says.
  std::string succeed(const std::string& line) const {
    const Outcome outcome = shell(line);
    EXPECT_EQ(outcome.status, 0) << line << "\n" << outcome.err;
    return outcome.err;
  }

  double val_loss(const std::string& folder) const { return *read_summary(at(folder))->val_loss; }
};

// Four rows do not divide among three ranks. At this width each block is a bucket of its own.
TEST_F(Launched, AnyNumberOfRanksLearnsTheSameAndResumesOnAnother) {
  const std::string train =
      "train tiny.yaml train.steps=50 train.eval_every=0 model.dropout=0.1 model.ffn_width=8200 "
      "model.context=4 optimizer.lr=1e-3 data.validation_fraction=0.02 --out ";
  const Strings said_alone = split_lines(succeed("tapeformer " + train + "one"));
  EXPECT_EQ(split_lines(succeed(on(2) + train + "two")).size(), said_alone.size());
  succeed(on(3) + train + "three --stop-after 30");
  EXPECT_THAT(succeed(on(2) + train + "three --resume"), HasSubstr("resuming at step 30"));
  for (const char* folder : {"two", "three"}) {
    EXPECT_NEAR(val_loss(folder), val_loss("one"), 1e-4);
    EXPECT_NEAR(read_metrics(at(folder)).back().loss, read_metrics(at("one")).back().loss, 1e-4);
  }
}

TEST_F(Launched, RanksMixSourcesAndSampleAsOneProcessDoes) {
  write("more.txt", sample_text(60, 2));
  const std::string train =
      "train tiny.yaml 'data.path=[text.txt, more.txt]' 'data.weights=[1, 2]' "
      "train.sample_prompts=the --out ";
  succeed("tapeformer " + train + "one");
  succeed(on(2) + train + "two");
  EXPECT_NEAR(val_loss("two"), val_loss("one"), 1e-4);
  EXPECT_NEAR(read_summary(at("two"))->val_metrics.at("loss/more.txt"),
              read_summary(at("one"))->val_metrics.at("loss/more.txt"), 1e-4);
  EXPECT_EQ(read_samples(at("two")).size(), 4);
}

TEST_F(Launched, MoreRanksThanRowsAndEveryKindOfGradient) {
  for (const std::string settings :
       {"train.batch_size=2 model.family=encoder_decoder model.positions=relative "
        "train.recompute=true",
        "train.batch_size=5 train.micro_batch_size=1 model.tie_embeddings=false model.residual=mhc",
        "model.experts=3 model.active_experts=1 model.residual=attention model.init=xavier "
        "optimizer.qk_clip=0.5"}) {
    const std::string train =
        "train tiny.yaml train.steps=3 model.ffn_width=8200 model.context=4 "
        "data.validation_fraction=0.02 optimizer.name=sgd " +
        settings;
    succeed(fmt::format("rm -rf one three; tapeformer {0} --out one; {1}{0} --out three", train,
                        on(3)));
    EXPECT_LT(largest_difference(
                  load_transformer(open_model(at("one/last.ckpt")))->parameters().values(),
                  load_transformer(open_model(at("three/last.ckpt")))->parameters().values()),
              1e-6)
        << settings;
  }
}

TEST_F(Launched, WhenARankDiesTheJobEndsAndResumes) {
  const std::string train =
      "train tiny.yaml train.steps=1e9 train.eval_every=0 train.checkpoint_every=20 --out a";
  EXPECT_NE(shell(on(2) + train +
                  " &\nwhile kill -0 $! && [ ! -e a/previous.ckpt ]; do sleep 0.02; done\n"
                  "kill -KILL $(cut -d' ' -f2 /proc/$!/task/$!/children); wait $!")
                .status,
            0);
  EXPECT_THAT(succeed(on(2) + train + " --resume --stop-after 1"), HasSubstr("resuming at step"));
}

TEST_F(Launched, ASignalToOneRankSavesAndStopsAll) {
  const Outcome outcome =
      shell(on(2) +
            "train tiny.yaml train.steps=1e9 train.eval_every=0 --out a &\n"
            "while kill -0 $! && [ ! -s a/metrics.jsonl ]; do sleep 0.02; done\n"
            "kill -TERM $(cut -d' ' -f2 /proc/$!/task/$!/children); wait $!");
  EXPECT_EQ(outcome.status, 143) << outcome.err;
  EXPECT_TRUE(fs::exists(at("a/last.ckpt")));
}

TEST_F(Launched, DataThatChangesStopsAllRanksSaved) {
  write("ids.bin", std::string(4000, '\1'));
  const Outcome outcome =
      shell(on(2) +
            "train tiny.yaml data.path=ids.bin train.steps=1e9 train.eval_every=0 "
            "train.checkpoint_every=0 --out a &\n"
            "while kill -0 $! && [ ! -s a/metrics.jsonl ]; do sleep 0.02; done\n"
            "touch -d yesterday ids.bin; wait $!");
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("was changed"), HasSubstr("is saved at step")));
}

TEST_F(Launched, TheSummaryScoresAnEarlierBestOnAllRanks) {
  std::string backwards = sample_text(20);
  std::ranges::reverse(backwards);
  write("backwards.txt", backwards);
  succeed("tapeformer train tiny.yaml --out base");
  const std::string train =
      "train tiny.yaml init_from=base train.steps=60 data.validation_path=backwards.txt --out ";
  succeed("tapeformer " + train + "one; " + on(2) + train + "two");
  EXPECT_LT(read_summary(at("two"))->best_step, 60);
  EXPECT_NEAR(val_loss("two"), val_loss("one"), 1e-4);
}

TEST_F(Launched, AMistakeIsReportedOnce) {
  const Outcome outcome = shell(on(2) + "train tiny.yaml model.layrs=2");
  EXPECT_EQ(outcome.status, 2);
  EXPECT_NE(outcome.err.find("unknown key"), std::string::npos);
  EXPECT_EQ(outcome.err.find("unknown key"), outcome.err.rfind("unknown key"));
}

TEST_F(Launched, ABindingThatLeavesCoresIdleIsNamed) {
  if (available_cores() < 2) GTEST_SKIP() << "there is only one core";
  EXPECT_THAT(succeed(on(1, "hwthread") + "bench tiny.yaml --seconds 0"),
              HasSubstr("--bind-to none"));
}

TEST_F(Launched, ASweepSpreadsItsCells) {
  write("sweep.yaml", "base: tiny.yaml\ngrid: {model.heads: [1, 2, 4]}\n");
  EXPECT_THAT(succeed(on(2) + "sweep sweep.yaml --out two"),
              AllOf(HasSubstr("rank 0: 2 of 3 cells"), HasSubstr("rank 1: 1 of 3 cells")));
  succeed("tapeformer sweep sweep.yaml --out one");
  const auto untimed = [&](const std::string& file) {
    Strings rows = split_lines(read(file));
    for (std::string& row : rows) {
      const size_t end = row.rfind(','), start = row.rfind(',', end - 1);
      row.erase(start, end - start);
    }
    return rows;
  };
  EXPECT_EQ(untimed("two/results.csv"), untimed("one/results.csv"));
}

}  // namespace
}  // namespace tapeformer
