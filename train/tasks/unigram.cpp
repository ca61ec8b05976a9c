#include "train/tasks/unigram.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "core/options.h"

namespace tapeformer {
namespace {

// Calls visit(target, its place in its run of targets) on up to `most` examples, spread evenly.
template <typename Visit>
void for_targets(const UnigramOptions& options, const Dataset& data, int64_t most,
                 const Visit& visit) {
  for (int64_t i = 0; i < std::min(most, data.size()); ++i) {
    size_t place = 0;
    for (const int32_t target : data.spread(i, most).targets) {
      if (target == kNoTarget) {
        place = 0;
      } else {
        visit(std::ranges::count(options.sentinels, target) > 0 ? options.sentinels[0] : target,
              place++);
      }
    }
  }
}

// The targets seen at one place of an answer.
struct PlaceCounts {
  std::unordered_map<int32_t, double> counts;
  double total = 0;

  // Witten-Bell smoothing: the more different tokens were seen, the more `overall` is trusted.
  double probability(int32_t target, double overall) const {
    const auto kinds = static_cast<double>(counts.size());
    const auto found = counts.find(target);
    return ((found != counts.end() ? found->second : 0) + kinds * overall) / (total + kinds);
  }
};

}  // namespace

double unigram_loss(const UnigramOptions& options, const Dataset& training,
                    const Dataset& validation, int64_t most) {
  constexpr int64_t kMostTokens = 8'000'000;
  std::vector<double> counts(options.vocabulary);
  std::vector<PlaceCounts> places;
  double total = 0;
  const int64_t examples = 1 + kMostTokens / std::ssize(training.at(0).tokens);
  for_targets(options, training, examples, [&](int32_t target, size_t place) {
    ++counts[target];
    ++total;
    if (!options.by_place) return;
    if (place == places.size()) places.emplace_back();
    ++places[place].counts[target];
    ++places[place].total;
  });
  double plain = 0, by_place = 0, scored = 0;
  for_targets(options, validation, most, [&](int32_t target, size_t place) {
    // A token that training never has counts as seen once.
    const double overall = std::max(1.0, counts[target]) / std::max(1.0, total);
    plain -= std::log(overall);
    by_place -=
        std::log(place < places.size() ? places[place].probability(target, overall) : overall);
    ++scored;
  });
  return std::min(plain, by_place) / std::max(1.0, scored);
}

}  // namespace tapeformer
