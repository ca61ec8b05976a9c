#include "train/tokenizers/bpe.h"

#include <queue>
#include <utility>

#include "train/io/progress.h"
#include "train/tokenizers/splitter.h"

namespace tapeformer {
namespace {

uint64_t pair_key(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

// The distinct words of a text, and how often each pair of symbols occurs in them. A merge visits
// only the words that hold its pair.
class PairCounts {
 public:
  PairCounts(const std::vector<std::string_view>& texts, const Splitter& splitter) {
    constexpr size_t kLongestWord = 256;  // longer runs are not language, and slow every merge
    std::unordered_map<std::string_view, int64_t> frequencies;
    for (const std::string_view text : texts) {
      check_for_stop();
      splitter.split(text,
                     [&](std::string_view word) { ++frequencies[word.substr(0, kLongestWord)]; });
    }
    for (const auto& [text, frequency] : frequencies) {
      check_for_stop();
      Word& word = words_.emplace_back(Word{{}, frequency});
      for (const char byte : text) word.symbols.push_back(static_cast<uint8_t>(byte));
      count(words_.size() - 1, 1, -1);
    }
    publish();
  }

  // The most frequent pair that occurs at least twice; on a tie, the one with the lowest ids.
  bool take_best(std::pair<int32_t, int32_t>& best) {
    // A count in the queue may have fallen since. It is put right when it reaches the top.
    while (!queue_.empty()) {
      const auto [claimed, inverted_key] = queue_.top();
      queue_.pop();
      const int64_t actual = pairs_[~inverted_key].count;
      best = {~inverted_key >> 32, ~inverted_key & UINT32_MAX};
      if (claimed == actual) return actual > 1;
      if (actual > 0) queue_.emplace(actual, inverted_key);
    }
    return false;
  }

  void merge(std::pair<int32_t, int32_t> pair, int32_t result) {
    const std::vector<size_t> holders = std::move(pairs_[pair_key(pair.first, pair.second)].words);
    for (const size_t index : holders) {
      count(index, -1, result);
      std::vector<int32_t>& symbols = words_[index].symbols;
      size_t kept = 0;
      for (size_t i = 0; i < symbols.size(); ++i) {
        const bool hit = i + 1 < symbols.size() && std::pair(symbols[i], symbols[i + 1]) == pair;
        symbols[kept++] = hit ? result : symbols[i];
        if (hit) ++i;
      }
      symbols.resize(kept);
      count(index, 1, result);
    }
    publish();
  }

 private:
  struct Word {
    std::vector<int32_t> symbols;
    int64_t frequency;
  };
  struct Pair {
    int64_t count = 0;
    std::vector<size_t> words;
    bool fresh = false;
  };

  // Adds or removes a word's pairs. Those that hold `symbol`, or all if it is -1, are new.
  void count(size_t index, int sign, int32_t symbol) {
    const Word& word = words_[index];
    for (size_t i = 0; i + 1 < word.symbols.size(); ++i) {
      const uint64_t key = pair_key(word.symbols[i], word.symbols[i + 1]);
      Pair& pair = pairs_[key];
      pair.count += sign * word.frequency;
      const bool is_new = symbol < 0 || word.symbols[i] == symbol || word.symbols[i + 1] == symbol;
      if (sign < 0 || !is_new) continue;
      if (pair.words.empty() || pair.words.back() != index) pair.words.push_back(index);
      if (!std::exchange(pair.fresh, true)) fresh_.push_back(key);
    }
  }

  void publish() {
    for (const uint64_t key : std::exchange(fresh_, {})) {
      pairs_[key].fresh = false;
      queue_.emplace(pairs_[key].count, ~key);
    }
  }

  std::vector<Word> words_;
  std::unordered_map<uint64_t, Pair> pairs_;
  std::vector<uint64_t> fresh_;
  std::priority_queue<std::pair<int64_t, uint64_t>> queue_;
};

}  // namespace

void Merges::add(int32_t left, int32_t right, int32_t result) {
  by_pair_[pair_key(left, right)] = {static_cast<int32_t>(pairs_.size()), result};
  pairs_.emplace_back(left, right);
}

// The symbols form a linked list, and a queue holds the possible merges by rank and then place.
void Merges::apply(std::vector<int32_t>& symbols) const {
  constexpr int32_t kGone = -1;
  const int64_t size = std::ssize(symbols);
  if (size < 2 || pairs_.empty()) return;
  std::vector<int64_t> next(size);
  std::vector<int64_t> previous(size);
  using Candidate = std::pair<int32_t, int64_t>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto merge_at = [&](int64_t i) -> const Merge* {
    if (i < 0 || symbols[i] == kGone || next[i] == size) return nullptr;
    const auto found = by_pair_.find(pair_key(symbols[i], symbols[next[i]]));
    return found == by_pair_.end() ? nullptr : &found->second;
  };
  const auto offer = [&](int64_t i) {
    if (const Merge* merge = merge_at(i)) queue.emplace(merge->rank, i);
  };
  for (int64_t i = 0; i < size; ++i) {
    next[i] = i + 1;
    previous[i] = i - 1;
    offer(i);
  }
  while (!queue.empty()) {
    const auto [rank, i] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(i);
    if (merge == nullptr || merge->rank != rank) continue;
    symbols[i] = merge->result;
    symbols[next[i]] = kGone;
    next[i] = next[next[i]];
    if (next[i] < size) previous[next[i]] = i;
    offer(previous[i]);
    offer(i);
  }
  std::erase(symbols, kGone);
}

BpeVocabulary train_bpe(const std::vector<std::string_view>& texts, int64_t size,
                        BpePattern pattern) {
  BpeVocabulary vocabulary{.pattern = pattern};
  for (int byte = 0; byte < 256; ++byte) vocabulary.tokens.emplace_back(1, static_cast<char>(byte));
  PairCounts counts(texts, Splitter(pattern == BpePattern::kGpt2 ? kGpt2Pattern : kQwen2Pattern));
  std::unordered_map<std::string, int32_t> ids;  // two merges can spell one token
  std::pair<int32_t, int32_t> pair;
  while (std::ssize(vocabulary.tokens) < size && counts.take_best(pair)) {
    check_for_stop();
    const auto [token, fresh] =
        ids.emplace(vocabulary.tokens[pair.first] + vocabulary.tokens[pair.second],
                    static_cast<int32_t>(vocabulary.tokens.size()));
    if (fresh) vocabulary.tokens.push_back(token->first);
    vocabulary.merges.push_back(pair);
    counts.merge(pair, token->second);
  }
  return vocabulary;
}

}  // namespace tapeformer
