#pragma once

#include <memory>
#include <utility>

#include "core/tensor.h"

namespace tapeformer {

class GradientSlot;

// A tensor, and a handle to the slot where its gradient gathers. A constant has no slot. Slots
// never point back at inputs: the order of the tape is all the graph there is.
class Var {
 public:
  Var() = default;
  explicit Var(Tensor constant) : value_(std::move(constant)) {}
  // A value to differentiate by. Its gradient adds up over backward passes until it is cleared.
  static Var leaf(Tensor value);

  explicit operator bool() const { return static_cast<bool>(value_); }
  const Tensor& value() const { return value_; }
  const Shape& shape() const { return value_.shape(); }

  bool needs_gradient() const { return slot_ != nullptr; }
  // Undefined until a backward pass has reached this leaf.
  Tensor gradient() const;
  void clear_gradient() const;

 private:
  friend class GradientSlot;

  Tensor value_;
  std::shared_ptr<GradientSlot> slot_;
};

}  // namespace tapeformer
