// Choosing a token from logits. Nothing here sorts the vocabulary.

#include "nn/sampling.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/check.h"
#include "nn/generation.h"

namespace tapeformer {
namespace {

// In lanes, which the compiler keeps in vectors.
float largest_logit(std::span<const float> logits) {
  constexpr size_t kLanes = 16;
  std::array<float, kLanes> largest;
  largest.fill(-INFINITY);
  std::array<int32_t, kLanes> invalid{};
  for (size_t first = 0; first < logits.size(); first += kLanes) {
    for (size_t lane = 0; lane < std::min(kLanes, logits.size() - first); ++lane) {
      largest[lane] = std::max(largest[lane], logits[first + lane]);
      invalid[lane] |= logits[first + lane] < INFINITY ? 0 : 1;
    }
  }
  if (std::ranges::max(invalid) > 0)
    fail("the model's logits are not finite, so there is nothing to choose from");
  return std::ranges::max(largest);
}

struct Candidate {
  float weight;  // its probability, times a constant
  float logit;   // which keeps the order where a high temperature makes weights equal
  int32_t id;
};

double total_weight(std::span<const Candidate> candidates) {
  return std::transform_reduce(
      candidates.begin(), candidates.end(), 0.0, std::plus(),
      [](const Candidate& candidate) -> double { return candidate.weight; });
}

struct Reached {
  size_t count;   // of the likeliest candidates, which now come first, with the least likely last
  double weight;  // their total
};

// The fewest of the likeliest candidates whose weights together pass `mass`. It is a quickselect
// about the mean weight, which few tokens exceed, so one round leaves most of them behind.
Reached likeliest_beyond(std::span<Candidate> all, double total, double mass) {
  std::span<Candidate> open = all;
  double passed = 0;
  while (open.size() > 1) {
    const auto mean = static_cast<float>(total / static_cast<double>(open.size()));
    auto split = static_cast<size_t>(
        std::partition(open.begin(), open.end(), [&](Candidate c) { return c.weight > mean; }) -
        open.begin());
    if (split == 0 || split == open.size()) {  // they are all but equal
      split = open.size() / 2;
      std::ranges::nth_element(open, open.begin() + static_cast<int64_t>(split), {},
                               [](Candidate c) { return std::pair(-c.logit, c.id); });
    }
    const double head = total_weight(open.first(split));
    const bool in_head = passed + head > mass;
    passed += in_head ? 0 : head;
    open = in_head ? open.first(split) : open.subspan(split);
    total = in_head ? head : total_weight(open);
  }
  return {static_cast<size_t>(open.data() - all.data()) + 1, passed + open[0].weight};
}

}  // namespace

int32_t likeliest_token(std::span<const float> logits) {
  return static_cast<int32_t>(std::ranges::find(logits, largest_logit(logits)) - logits.begin());
}

std::vector<int32_t> likeliest_tokens(std::span<const float> logits, int64_t count) {
  largest_logit(logits);  // refuses NaN, which has no place in an order
  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  count = std::min<int64_t>(count, std::ssize(ids));
  std::partial_sort(ids.begin(), ids.begin() + count, ids.end(), [&](int32_t a, int32_t b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  });
  ids.resize(count);
  return ids;
}

int32_t sample_token(std::span<const float> logits, const SamplingOptions& options,
                     Random& random) {
  check(!logits.empty(), "sample_token: there are no logits");
  const int32_t best = likeliest_token(logits);
  const float largest = logits[best];
  if (options.temperature == 0 || largest == -INFINITY) return best;
  std::vector<Candidate> candidates;
  candidates.reserve(logits.size());
  const auto add = [&](int32_t id) {
    const float weight = std::exp(static_cast<float>((logits[id] - largest) / options.temperature));
    if (weight > 0) candidates.push_back({weight, logits[id], id});
  };
  if (options.top_k > 0 && options.top_k < std::ssize(logits)) {
    std::ranges::for_each(likeliest_tokens(logits, options.top_k), add);
  } else {
    for (int32_t id = 0; id < std::ssize(logits); ++id) add(id);
  }
  Reached kept{candidates.size(), total_weight(candidates)};
  if (options.top_p < 1) {
    kept =
        likeliest_beyond(candidates, kept.weight, std::nextafter(options.top_p * kept.weight, 0.0));
  }
  const std::span nucleus = std::span(candidates).first(kept.count);
  return nucleus[likeliest_beyond(nucleus, kept.weight, random.uniform() * kept.weight).count - 1]
      .id;
}

}  // namespace tapeformer
