#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/shape.h"

namespace tapeformer {

// No tensor holds kInt16. It is a Precision, under which matrix products round f32 operands.
enum class DType { kF32, kBF16, kI32, kInt16 };

constexpr int64_t size_of(DType dtype) { return dtype == DType::kBF16 ? 2 : 4; }
const char* name_of(DType dtype);

// Shared storage, an offset, a shape and a type. A tensor is contiguous and row-major, and copying
// one shares its storage. A default-constructed tensor is undefined and stands for "absent".
class Tensor {
 public:
  Tensor() = default;
  static Tensor empty(const Shape& shape, DType dtype = DType::kF32);
  static Tensor zeros(const Shape& shape, DType dtype = DType::kF32);
  static Tensor full(const Shape& shape, float value);
  static Tensor from_floats(const Shape& shape, const std::vector<float>& values);
  static Tensor from_ints(const Shape& shape, const std::vector<int32_t>& values);

  explicit operator bool() const { return storage_ != nullptr; }
  const Shape& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  int64_t elements() const { return shape_.elements(); }
  // The tensor read as a matrix: the last axis, and all the others together.
  int64_t columns() const { return shape_.rank() == 0 ? 1 : shape_[-1]; }
  int64_t rows() const { return columns() == 0 ? 0 : elements() / columns(); }

  // Views of the same storage.
  Tensor reshaped(const Shape& shape) const;
  Tensor view(int64_t first_element, const Shape& shape) const;

  Tensor clone() const;
  // This tensor if it has that type already, else a converted copy (rounded to nearest even).
  Tensor to(DType dtype) const;

  // Access from the host, which first waits for the device. Finish with a span before the next op
  // on its tensor. `floats` and `ints` need that very type; `to_vector` and `item` convert bf16.
  std::span<const float> floats() const;
  std::span<float> mutable_floats() const;
  std::span<const int32_t> ints() const;
  std::vector<float> to_vector() const;
  float item() const;

 private:
  friend struct TensorInternals;
  struct Storage;

  std::shared_ptr<Storage> storage_;
  int64_t offset_ = 0;  // in elements
  Shape shape_;
  DType dtype_ = DType::kF32;
};

// Where a kernel writes a result, and whether it adds to what is there or overwrites it.
struct Destination {
  Tensor tensor;
  bool add = false;

  explicit operator bool() const { return static_cast<bool>(tensor); }
};

}  // namespace tapeformer
