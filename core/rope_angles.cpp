#include "core/rope_angles.h"

#include <map>
#include <vector>

namespace tapeformer {

RopeKey rope_key(const RopeOptions& options) {
  const auto& [factor, low, high, original_context] = options.scaling;
  return {options.base,    static_cast<double>(options.heads.size), factor, low, high,
          original_context};
}

const float* rope_angles(const RopeOptions& options, int64_t positions) {
  thread_local std::map<RopeKey, std::vector<float>> tables;
  const int64_t size = options.heads.size;
  const int64_t half = size / 2;
  std::vector<float>& table = tables[rope_key(options)];
  for (int64_t position = std::ssize(table) / size; position < positions; ++position) {
    table.resize(table.size() + size);
    for (int64_t i = 0; i < half; ++i) {
      const double angle = static_cast<double>(position) * options.frequency(i);
      table[position * size + i] = static_cast<float>(std::cos(angle));
      table[position * size + half + i] = static_cast<float>(std::sin(angle));
    }
  }
  return table.data();
}

}  // namespace tapeformer
