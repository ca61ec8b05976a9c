#pragma once

#include <memory>
#include <utility>

#include "core/tensor.h"

namespace tapeformer {

class GradientSlot;

// A tensor that takes part in automatic differentiation. Unless it is a constant, it has a slot in
// which its gradient accumulates. It holds no link to its inputs: the tape records the ops in
// order.
class Var {
 public:
  Var() = default;
  explicit Var(Tensor constant) : value_(std::move(constant)) {}
  // A value whose gradient is wanted. That accumulates over backward passes until it is cleared.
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
