// The rewards that are built in.

#include "train/tasks/rewards.h"

#include "tests/support.h"
#include "train/config/config_file.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

float reward_for(const std::string& reward, const std::string& text, const std::string& right) {
  Config config;
  apply_settings(parse_overrides({"objective.kind=grpo", "objective.reward=" + reward}), config);
  if (reward == "pattern") config.objective.keys["pattern"] = right;
  Answer answer{.text = text};
  answer.example.fields = std::make_shared<RowFields>(RowFields{{"Answer", {right}}});
  Step step;
  return score_answers(*make_task(config, Tokenizer::bytes()), step, {&answer, 1}).at(0);
}

TEST(Rewards, NumberReadsTheLastNumberAsPeopleWriteIt) {
  for (const auto& [text, right] : {std::pair("2 + 40 is 42.", "42"),
                                    {"It costs $1,250.50", "1250.5"},
                                    {"\\boxed{-3}", "5 - 8\n#### -3"},
                                    {"−3 degrees", "-3"},
                                    {"pages 3-4", "4"},
                                    {"about .5", "0.50"},
                                    {"Done.5", "5"},
                                    {"2e3", "2,000"},
                                    {"1,2,3", "3"},
                                    {"0", "0.0"}})
    EXPECT_EQ(reward_for("number", text, right), 1) << text;
  for (const char* text : {"", "none", "42, or 43", "-42", "4.2", "142", "42,000", "1e999"})
    EXPECT_EQ(reward_for("number", text, "42"), 0) << text;
  for (const char* right : {"many", "1/2", "3,5"}) {
    EXPECT_THAT(message_of([&] { reward_for("number", "2", right); }),
                ::testing::HasSubstr("needs one number"));
  }
}

TEST(Rewards, ExactAndPatternIgnoreOnlyTheSpacesAtTheEnds) {
  EXPECT_EQ(reward_for("exact", " Paris\n", "Paris "), 1);
  EXPECT_EQ(reward_for("exact", "paris", "Paris"), 0);
  EXPECT_EQ(reward_for("exact", "Paris.", "Paris"), 0);
  EXPECT_EQ(reward_for("pattern", " yes\n", "^(yes|no)$"), 1);
  EXPECT_EQ(reward_for("pattern", "yes, sir", "^(yes|no)$"), 0);
  EXPECT_EQ(reward_for("pattern", "a <b>\n</b> c", "(?s)<b>.*</b>"), 1);
  EXPECT_EQ(reward_for("pattern", "fine", "^(?!.*sorry)"), 1);
  EXPECT_EQ(reward_for("pattern", "so sorry", "^(?!.*sorry)"), 0);
}

}  // namespace
}  // namespace tapeformer
