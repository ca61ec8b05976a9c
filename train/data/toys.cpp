#include "train/data/toys.h"

#include <fmt/ranges.h>

#include <functional>
#include <numeric>
#include <span>

#include "core/check.h"
#include "core/random.h"

namespace tapeformer {
namespace {

using ToyPair = std::pair<std::string, std::string>;
using ToyPairs = std::vector<ToyPair>;

// Every "a b", with the result modulo `size`.
template <typename Operation>
ToyPairs modular(int64_t size) {
  ToyPairs pairs;
  for (int64_t a = 0; a < size; ++a) {
    for (int64_t b = 0; b < size; ++b)
      pairs.emplace_back(fmt::format("{} {}", a, b),
                         std::to_string((Operation()(a, b) + size) % size));
  }
  return pairs;
}

// Lists of different numbers under `size`, each to be written again. Their lengths vary, so no
// fixed offset finds the next number. What does is to look after the last one's first occurrence.
ToyPairs repeats(int64_t size) {
  constexpr int64_t kRows = 20'000, kLongest = 24;
  const int64_t longest = std::min(size, kLongest), shortest = (longest + 3) / 4;
  Random random = Random(0).fork("repeats");
  std::vector<int64_t> numbers(size);
  std::iota(numbers.begin(), numbers.end(), 0);
  ToyPairs pairs;
  while (std::ssize(pairs) < kRows) {
    random.shuffle(std::span(numbers));
    const auto list = std::span(numbers).first(shortest + random.below(longest - shortest + 1));
    const std::string text = fmt::format("{}", fmt::join(list, " "));
    pairs.emplace_back(text, text);
  }
  return pairs;
}

}  // namespace

std::vector<std::string> toy_pairs(const std::string& name) {
  constexpr int64_t kLargest = 1000;
  for (const auto& [stem, make] : {std::pair("add", &modular<std::plus<>>),
                                   {"subtract", modular<std::minus<>>},
                                   {"multiply", modular<std::multiplies<>>},
                                   {"repeat", repeats}}) {
    for (int64_t size = 2; size <= kLargest; ++size) {
      if (name != fmt::format("{}{}-{}", kToyPrefix, stem, size)) continue;
      ToyPairs pairs = make(size);
      Random(0).fork("toy").shuffle(std::span(pairs));
      std::vector<std::string> sides;
      for (const auto& [source, target] : pairs) sides.insert(sides.end(), {source, target});
      return sides;
    }
  }
  refuse(
      "{}: the toys are toy:add-N, toy:subtract-N, toy:multiply-N and toy:repeat-N, with N from 2 "
      "to {}",
      name, kLargest);
}

}  // namespace tapeformer
