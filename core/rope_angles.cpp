#include "core/rope_angles.h"

#include <map>
#include <vector>

namespace tapeformer {

RopeKey rope_key(const RopeOptions& options) {
  const auto& [factor, low, high, original_context] = options.scaling;
  return {
      options.base,    static_cast<double>(options.heads.size), factor, low, high, original_context,
      options.fraction};
}

std::vector<float> rope_angles_at(const RopeOptions& options, int64_t position) {
  const int64_t half = options.heads.size / 2;
  std::vector<float> row(options.heads.size);
  for (int64_t i = 0; i < half; ++i) {
    const double angle = static_cast<double>(position) * options.frequency(i);
    row[i] = static_cast<float>(std::cos(angle));
    row[half + i] = static_cast<float>(std::sin(angle));
  }
  return row;
}

const float* rope_angles(const RopeOptions& options, int64_t positions) {
  thread_local std::map<RopeKey, std::vector<float>> tables;
  std::vector<float>& table = tables[rope_key(options)];
  for (int64_t position = std::ssize(table) / options.heads.size; position < positions;
       ++position) {
    const std::vector<float> row = rope_angles_at(options, position);
    table.insert(table.end(), row.begin(), row.end());
  }
  return table.data();
}

}  // namespace tapeformer
