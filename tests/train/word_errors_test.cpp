#include "train/tasks/word_errors.h"

#include "tests/support.h"

namespace tapeformer {
namespace {

TEST(WordErrorRate, CountsWordsAndNotHowTheyAreWritten) {
  const std::vector<std::tuple<std::string, std::string, int64_t, int64_t>> cases = {
      {"the cat sat down", "a cat down there", 3, 4},
      {"We don’t know.", "we don't know", 0, 3},
      {"itʼs ‘so’, l´eau", "it's so l'eau", 0, 3},
      {"we're", "were", 1, 1},
      {"caf\u00E9 Straße", "cafe\u0301 STRASSE", 0, 2},
      {"ﬁne, co\u00ADoperate — ２", "fine cooperate 2", 0, 3},
      {"今天天气好。OK", "今天 天汽好 ok", 1, 6},
      {"", "made up", 2, 0}};
  for (const auto& [wanted, given, errors, words] : cases) {
    EXPECT_EQ(word_errors(wanted, given).errors, errors) << wanted;
    EXPECT_EQ(word_errors(wanted, given).words, words) << wanted;
  }
}

}  // namespace
}  // namespace tapeformer
