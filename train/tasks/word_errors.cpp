#include "train/tasks/word_errors.h"

#include <algorithm>
#include <numeric>

#include "train/data/rows.h"
#include "train/tokenizers/splitter.h"

namespace tapeformer {
namespace {

using Words = std::vector<std::string>;

Words spoken_words(std::string text) {
  for (const std::string_view apostrophe : {"’", "‘", "ʼ", "´", "`", "′"}) {
    for (size_t at = 0; (at = text.find(apostrophe, at)) != std::string::npos;)
      text.replace(at, apostrophe.size(), "'");
  }
  // Thai and Lao, Burmese, Khmer, kana, and Chinese characters.
  static const std::string unspaced =
      "\u0E00-\u0EFF\u1000-\u109F\u1780-\u17FF\u3041-\u30FF\u3400-\u9FFF\U00020000-\U000323AF";
  static const std::string letter = R"([\p{L}\p{M}\p{N}])";
  static const Splitter splitter(
      fmt::format("(?={0})[{1}]|(?:(?![{1}]){0})+(?:'(?:(?![{1}])\\p{{L}})+)*", letter, unspaced),
      Splitter::kDropGaps);
  Words words;
  splitter.split(comparable(text), [&](std::string_view word) { words.emplace_back(word); });
  return words;
}

int64_t edit_distance(const Words& a, const Words& b) {
  std::vector<int64_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const std::string& word : a) {
    int64_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const int64_t best =
          std::min({diagonal + (word == b[j] ? 0 : 1), row[j] + 1, row[j + 1] + 1});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

}  // namespace

WordErrors word_errors(const std::string& wanted, const std::string& given) {
  const Words words = spoken_words(wanted);
  return {edit_distance(words, spoken_words(given)), std::ssize(words)};
}

}  // namespace tapeformer
