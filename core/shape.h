#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

namespace tapeformer {

// The sizes of a tensor's axes, slowest first. A negative axis counts from the end.
class Shape {
 public:
  static constexpr int kMaxRank = 6;

  Shape() = default;  // a scalar
  Shape(std::initializer_list<int64_t> sizes) : Shape(std::span(sizes.begin(), sizes.size())) {}
  explicit Shape(std::span<const int64_t> sizes);

  int rank() const { return rank_; }
  int64_t elements() const { return elements_; }
  int64_t operator[](int axis) const { return sizes_[index_of(axis)]; }
  // `axis` counted from the front. Throws if there is no such axis.
  int index_of(int axis) const;
  // This shape with one axis resized.
  Shape with(int axis, int64_t size) const;

  const int64_t* begin() const { return sizes_.data(); }
  const int64_t* end() const { return sizes_.data() + rank_; }
  std::string str() const;
  bool operator==(const Shape&) const = default;

 private:
  std::array<int64_t, kMaxRank> sizes_{};
  int64_t elements_ = 1;
  int rank_ = 0;
};

}  // namespace tapeformer
