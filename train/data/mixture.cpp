#include "train/data/mixture.h"

#include <algorithm>
#include <iterator>

namespace tapeformer {

Mixture::Mixture(std::vector<Part> parts) : parts_(std::move(parts)) {
  double total = 0;
  for (const Part& part : parts_) {
    starts_.push_back(starts_.back() + part.data->size());
    shares_so_far_.push_back(total += part.share);
  }
  for (double& share : shares_so_far_) share /= total;  // so that rounding leaves no gap below 1
}

std::span<const Mixture::Part> Mixture::parts_of(const Dataset& data) {
  const auto* mixture = dynamic_cast<const Mixture*>(&data);
  return mixture != nullptr ? mixture->parts_ : std::span<const Part>();
}

Example Mixture::at(int64_t index) const {
  const auto part = std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
  return parts_[part].data->at(index - starts_[part]);
}

int64_t Mixture::tokens() const {
  int64_t total = 0;
  for (const Part& part : parts_) total += part.data->tokens();
  return total;
}

// Row k of the run takes the source in whose share of [0, 1) the fraction of k times the golden
// ratio falls. Those points spread far more evenly than random ones, so each source gets its share
// of every few batches, even if that is less than a row of each.
std::vector<Example> Mixture::draw(uint64_t seed, int64_t step, int64_t batch_size) const {
  constexpr uint64_t kGoldenFraction = 0x9E3779B97F4A7C15;  // of 2^64
  const Random random = Random(seed).fork("sources");
  const uint64_t offset = random.fork("offset").bits();
  std::vector<int64_t> rows(parts_.size());
  for (int64_t k = (step - 1) * batch_size; k < step * batch_size; ++k) {
    const uint64_t fraction = offset + static_cast<uint64_t>(k) * kGoldenFraction;
    const double point = static_cast<double>(fraction >> 11) * 0x1p-53;
    ++rows[std::ranges::upper_bound(shares_so_far_, point) - shares_so_far_.begin()];
  }
  std::vector<Example> examples;
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (rows[i] == 0) continue;
    std::ranges::move(parts_[i].data->draw(random.fork(i).bits(), step, rows[i]),
                      std::back_inserter(examples));
  }
  return examples;
}

}  // namespace tapeformer
