#include "core/random.h"

#include <cmath>
#include <numbers>

#include "core/check.h"

namespace tapeformer {
namespace {

constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;

// SplitMix64's finaliser: a bijection in which every input bit reaches every output bit.
uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// Box and Muller's transform: two independent normal values from 64 bits.
std::pair<float, float> normal_pair(uint64_t bits) {
  const float radius = std::sqrt(-2 * std::log((static_cast<float>(bits >> 32) + 0.5F) * 0x1p-32F));
  const float angle = static_cast<float>(bits & 0xFFFFFF) * 0x1p-23F * std::numbers::pi_v<float>;
  return {radius * std::cos(angle), radius * std::sin(angle)};
}

}  // namespace

Random::Random(uint64_t seed) : key_(mix(seed + kGoldenRatio)) {}

Random Random::fork(uint64_t index) const { return Random(key_ ^ mix(~index)); }

Random Random::fork(std::string_view purpose) const {
  uint64_t hash = purpose.size();
  for (const char letter : purpose) hash = mix(hash + kGoldenRatio + static_cast<uint8_t>(letter));
  return fork(hash);
}

uint64_t Random::bits() { return mix(key_ + kGoldenRatio * ++counter_); }

double Random::uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }

double Random::normal() { return normal_pair(bits()).first; }

int64_t Random::below(int64_t bound) {
  check(bound > 0, "Random::below needs a positive bound, not {}", bound);
  return static_cast<int64_t>(bits() % static_cast<uint64_t>(bound));
}

Tensor Random::normal(const Shape& shape, float deviation) {
  Tensor tensor = Tensor::empty(shape);
  const std::span<float> values = tensor.mutable_floats();
  for (size_t i = 0; i < values.size(); i += 2) {
    const auto [first, second] = normal_pair(bits());
    values[i] = deviation * first;
    if (i + 1 < values.size()) values[i + 1] = deviation * second;
  }
  return tensor;
}

Tensor Random::uniform(const Shape& shape, float low, float high) {
  Tensor tensor = Tensor::empty(shape);
  for (float& value : tensor.mutable_floats()) {
    value = low + (high - low) * static_cast<float>(uniform());
  }
  return tensor;
}

}  // namespace tapeformer
