#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include "core/tensor.h"

namespace tapeformer {

// Counter-based random numbers: the n-th draw is a hash of a key and n. `fork` derives a key, so
//
//   Random(seed).fork("batch").fork(step).fork(row)
//
// gives the same numbers whatever else was drawn, and there is no state to save in a checkpoint.
class Random {
 public:
  explicit Random(uint64_t seed);

  Random fork(uint64_t index) const;
  Random fork(std::string_view purpose) const;

  uint64_t bits();
  double uniform();  // in [0, 1)
  double normal();
  int64_t below(int64_t bound);  // in [0, bound)

  Tensor normal(const Shape& shape, float deviation = 1);
  Tensor uniform(const Shape& shape, float low, float high);

  template <typename T>
  void shuffle(std::span<T> items) {
    for (int64_t n = std::ssize(items); n > 1; --n) std::swap(items[n - 1], items[below(n)]);
  }

 private:
  uint64_t key_;
  uint64_t counter_ = 0;
};

}  // namespace tapeformer
