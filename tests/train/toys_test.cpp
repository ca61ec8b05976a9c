// Toy tasks, and the verdicts on them.

#include "train/data/toys.h"

#include <cmath>
#include <set>

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/models/loading.h"
#include "train/runs/run.h"
#include "train/runs/verdict.h"

namespace tapeformer {
namespace {

class Toys : public FolderTest {
 protected:
  Summary run(const std::string& folder, Strings settings) const {
    settings.insert(settings.begin(),
                    {"data.path=toy:add-11", "model.width=32", "train.batch_size=60",
                     "train.eval_every=0", "train.precision=f32"});
    train(load_config(fs::path(SOURCE_FOLDER) / "configs/toys/grokking.yaml", settings),
          {at(folder)});
    return read_summary(at(folder)).value_or(Summary());
  }
};

TEST_F(Toys, ATableHasEachSumOnce) {
  const Strings sides = toy_pairs("toy:subtract-7");
  std::set<std::string> seen;
  for (size_t i = 0; i < sides.size(); i += 2) {
    seen.insert(sides[i]);
    EXPECT_EQ((sides[i + 1][0] - '0' + sides[i][2] - '0') % 7, sides[i][0] - '0') << sides[i];
  }
  EXPECT_EQ(seen.size(), 49U);
  EXPECT_EQ(sides.size(), 98U);
  EXPECT_THAT(message_of([] { toy_pairs("toy:divide-7"); }), HasSubstr("toy:add-N"));
}

// Half of the targets are the end token, which is always right.
TEST_F(Toys, KnowingOnlyWhereAnAnswerEndsIsNotLearning) {
  const Summary early = run("early", {"train.steps=25"});
  EXPECT_NEAR(early.baseline_loss.value_or(0), std::log(11) / 2, 0.2);
  EXPECT_EQ(verdict_of(early), RunOutcome::kStalled);
}

TEST_F(Toys, MemorisingIsOverfitting) {
  const Summary summary = run("memorised", {"train.steps=250", "optimizer.weight_decay=0"});
  EXPECT_GT(summary.at_last_step().train_metrics.at("exact_match"), 0.95);
  EXPECT_LT(summary.at_last_step().val_metrics.at("exact_match"), 0.5);
  EXPECT_EQ(verdict_of(summary), RunOutcome::kOverfit);
  EXPECT_THAT(read("memorised/summary.json"), HasSubstr("overfit"));
}

TEST_F(Toys, KeptWeightsAreThoseOfTheirStep) {
  const Strings bare = {"model.ffn_width=0", "model.norm_placement=none",
                        "schedule.decay=constant"};
  const auto weights = [&](const std::string& file) {
    return load_transformer(open_model(at(file)))->parameters().values().clone();
  };
  run("long", {bare[0], bare[1], bare[2], "train.steps=25", "train.keep_every=12"});
  run("short", {bare[0], bare[1], bare[2], "train.steps=12"});
  EXPECT_EQ(largest_difference(weights("long/step-12.ckpt"), weights("short/last.ckpt")), 0);
  EXPECT_GT(largest_difference(weights("long/step-0.ckpt"), weights("long/step-24.ckpt")), 0);
  const std::unique_ptr<Transformer> model = load_transformer(open_model(at("long")));
  for (const Parameter& parameter : model->parameters().all())
    EXPECT_THAT(parameter.spec().name, AllOf(Not(HasSubstr("ffn")), Not(HasSubstr("norm"))));
}

}  // namespace
}  // namespace tapeformer
