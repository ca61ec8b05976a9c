#include "core/shape.h"

#include <fmt/ranges.h>

#include "core/check.h"

namespace tapeformer {

Shape::Shape(std::span<const int64_t> sizes) {
  constexpr int64_t kMaxElements = int64_t{1} << 56;
  check(sizes.size() <= kMaxRank, "a shape has at most {} axes, not {}", kMaxRank, sizes.size());
  for (const int64_t size : sizes) {
    if (size < 0 || __builtin_mul_overflow(elements_, size, &elements_) ||
        elements_ > kMaxElements) {
      fail("the shape [{}] is negative or too large", fmt::join(sizes, ", "));
    }
    sizes_[rank_++] = size;
  }
}

int Shape::index_of(int axis) const {
  check(axis >= -rank_ && axis < rank_, "the shape {} has no axis {}", *this, axis);
  return axis < 0 ? axis + rank_ : axis;
}

Shape Shape::with(int axis, int64_t size) const {
  auto sizes = sizes_;
  sizes[index_of(axis)] = size;
  return Shape(std::span(sizes).first(rank_));
}

std::string Shape::str() const { return fmt::format("[{}]", fmt::join(begin(), end(), ", ")); }

}  // namespace tapeformer
