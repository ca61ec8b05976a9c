#pragma once

// Byte-pair encoding: applying merges, and learning them.

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

namespace tapeformer {

class Merges {
 public:
  // Earlier merges apply first.
  void add(int32_t left, int32_t right, int32_t result);
  const std::vector<std::pair<int32_t, int32_t>>& pairs() const { return pairs_; }

  // Merges the symbols of one word in place, in O(n log n).
  void apply(std::vector<int32_t>& symbols) const;

 private:
  struct Merge {
    int32_t rank, result;
  };
  std::unordered_map<uint64_t, Merge> by_pair_;
  std::vector<std::pair<int32_t, int32_t>> pairs_;
};

// How text is cut into the words that no merge crosses. splitter.h has both.
enum class BpePattern { kGpt2, kQwen2 };

struct BpeVocabulary {
  std::vector<std::string> tokens;  // the 256 bytes, then what the merges make
  std::vector<std::pair<int32_t, int32_t>> merges;
  BpePattern pattern = BpePattern::kGpt2;
};

// Merges the most frequent pair, again and again, until there are `size` tokens or no pair repeats.
BpeVocabulary train_bpe(const std::vector<std::string_view>& texts, int64_t size,
                        BpePattern pattern = BpePattern::kGpt2);

}  // namespace tapeformer
