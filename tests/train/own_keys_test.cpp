#include "nn/own_keys.h"

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/config/config_paths.h"
#include "train/lab/sweep_file.h"

namespace tapeformer {
namespace {

class OwnKeysTest : public FolderTest {
 protected:
  OwnKeysTest() {
    declare_keys(KeyOwner::kBlock, "keyed",
                 {{"rank", 32}, {"gated", false}, {"mode", std::string("a")}});
    declare_keys(KeyOwner::kBlock, "other_keyed", {{"rank", 0.5}});
    declare_keys(KeyOwner::kObjective, "taught", {{"mentor", fs::path(), true}, {"heat", 2.0}});
  }

  Config load(const std::string& yaml, const Strings& overrides = {}) const {
    return load_config(write("c.yaml", yaml), overrides);
  }
  std::string refusal(const std::string& yaml, const Strings& overrides = {}) const {
    return message_of([&] { load(yaml, overrides); });
  }
};

TEST_F(OwnKeysTest, TakeTheirDefaultsAndMayComeBeforeTheirOwner) {
  const OwnKeys keys =
      load("model: {rank: 8}", {"model.block=keyed", "model.mode=x #1"}).model.keys;
  EXPECT_EQ(keys, (OwnKeys{{"rank", 8}, {"gated", false}, {"mode", std::string("x #1")}}));
}

TEST_F(OwnKeysTest, AreCheckedByTypeAndByOwner) {
  EXPECT_THAT(refusal("model: {block: keyed,\n  rank: 0.5}"), HasSubstr("c.yaml:2: model.rank"));
  EXPECT_THAT(refusal("model: {rank: 8}"), HasSubstr("only under model.block: keyed or"));
  EXPECT_THAT(refusal("model: {block: keyed, gatd: true}"), HasSubstr("mean 'model.gated'"));
  EXPECT_THAT(refusal("model: {block: absent, depth_of_it: 1}"), HasSubstr("register that first"));
  EXPECT_THAT(refusal("objective: {kind: taught}"), HasSubstr("needs objective.mentor"));
  declare_keys(KeyOwner::kBlock, "thief", {{"width", 1}});
  EXPECT_THAT(refusal("model: {block: thief}"), HasSubstr("model.width is built in"));
}

TEST_F(OwnKeysTest, GoWithTheirOwner) {
  const std::string file = "model: {block: keyed, gated: true}";
  EXPECT_TRUE(load(file, {"model.block=standard"}).model.keys.empty());
  EXPECT_EQ(load(file, {"model.block=other_keyed"}).model.keys, (OwnKeys{{"rank", 0.5}}));
}

TEST_F(OwnKeysTest, AreWrittenBackAndFixed) {
  const Config config = load("objective: {kind: taught, mentor: runs/a, heat: 1e-3}");
  EXPECT_EQ(config.objective.keys.get<fs::path>("mentor"), at("runs/a"));
  const std::string yaml = to_yaml_in(at("c.yaml"), config);
  EXPECT_THAT(yaml, HasSubstr("mentor: \"./runs/a\""));
  EXPECT_TRUE(differences(config, load(yaml)).empty());
  const std::vector<Difference> changes = differences(config, load(yaml, {"objective.heat=3"}));
  ASSERT_EQ(changes.size(), 1);
  EXPECT_TRUE(changes[0].fixed);
}

TEST_F(OwnKeysTest, StayInAStoredConfigWhoseOwnerIsMissing) {
  const Config stored = stored_config("objective: {kind: gone, share: 0.25}", "a checkpoint");
  EXPECT_EQ(stored.objective.keys, (OwnKeys{{"share", 0.25}}));
  EXPECT_EQ(stored_config("model: {block: gone, a: 4, b: true, c: '007'}", "x").model.keys,
            (OwnKeys{{"a", 4}, {"b", true}, {"c", std::string("007")}}));
  declare_keys(KeyOwner::kObjective, "gone", {{"share", 1.0}});
  EXPECT_EQ(stored_config(to_yaml(stored), "its copy").objective.keys.get<double>("share"), 0.25);
}

TEST_F(OwnKeysTest, ServeAsASweepsAxesAndInItsArms) {
  const SweepPlan plan = read_sweep(write("s.yaml",
                                          "set: {model.block: keyed}\n"
                                          "arms: {plain: {}, gate 0.1: {model.gated: true}}\n"
                                          "grid: {model.rank: [4, 8]}"),
                                    {});
  ASSERT_EQ(plan.cells.size(), 4);
  EXPECT_EQ(plan.cells[3].values, (Strings{"gate 0.1", "8"}));
  EXPECT_EQ(plan.cells[3].config.model.keys.get<int64_t>("rank"), 8);
  EXPECT_TRUE(plan.cells[3].config.model.keys.get<bool>("gated"));
}

}  // namespace
}  // namespace tapeformer
