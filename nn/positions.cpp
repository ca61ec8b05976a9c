#include "nn/positions.h"

#include <algorithm>
#include <cmath>

namespace tapeformer {

Tensor sinusoid_table(int64_t positions, int64_t width) {
  Tensor table = Tensor::empty({positions, width});
  const std::span<float> values = table.mutable_floats();
  const int64_t half = width / 2;
  for (int64_t i = 0; i < half; ++i) {
    const double frequency = std::pow(10000, -static_cast<double>(i) / static_cast<double>(half));
    for (int64_t position = 0; position < positions; ++position) {
      const double angle = static_cast<double>(position) * frequency;
      values[position * width + i] = static_cast<float>(std::sin(angle));
      values[position * width + half + i] = static_cast<float>(std::cos(angle));
    }
  }
  return table;
}

int32_t relative_bucket(int64_t offset, bool bidirectional) {
  const int32_t buckets = bidirectional ? kRelativeBuckets / 2 : kRelativeBuckets;
  const int32_t first = bidirectional && offset > 0 ? buckets : 0;
  const int64_t distance = bidirectional ? std::abs(offset) : std::max<int64_t>(-offset, 0);
  const int32_t exact = buckets / 2;
  if (distance < exact) return first + static_cast<int32_t>(distance);
  // Base 2 keeps the distances 16, 32 and 64 exactly on their boundaries.
  const double share = std::log2(static_cast<double>(distance) / exact) /
                       std::log2(static_cast<double>(kFarthestBucketDistance) / exact);
  return first + std::min(buckets - 1, exact + static_cast<int32_t>(share * exact));
}

Tensor relative_buckets(int64_t reach, bool bidirectional) {
  std::vector<int32_t> buckets;
  for (int64_t offset = reach; offset >= -reach; --offset) {
    buckets.push_back(relative_bucket(offset, bidirectional));
  }
  return Tensor::from_ints({std::ssize(buckets)}, buckets);
}

double keys_seen(int64_t context, int64_t window, bool causal) {
  const auto all = static_cast<double>(context);
  const double reach = window > 0 ? std::min(all, static_cast<double>(window)) : all;
  return (causal ? 1 : 2) * (reach - reach * reach / (2 * all));
}

}  // namespace tapeformer
