// Apart from the rest of support.h, since the kernel tests need it where the program is not built.

#include <cmath>

#include "tests/support.h"

namespace tapeformer {

double largest_difference(const Tensor& a, const Tensor& b) {
  const std::vector<float> left = a.to_vector();
  const std::vector<float> right = b.to_vector();
  if (left.size() != right.size()) return NAN;
  double largest = 0;
  for (size_t i = 0; i < left.size(); ++i) {
    const double difference = std::abs(double{left[i]} - right[i]);
    if (std::isnan(difference)) return NAN;
    largest = std::max(largest, difference);
  }
  return largest;
}

}  // namespace tapeformer
