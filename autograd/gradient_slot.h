#pragma once

#include <functional>
#include <memory>

#include "autograd/var.h"

namespace tapeformer {

// Gathers the gradient of one value, in that value's shape and type. The first writer overwrites
// and later ones add, so no buffer is ever zeroed only to be added to.
class GradientSlot {
 public:
  // `home`, if given, returns the buffer that this gradient always lives in.
  static Var attach(Tensor value, std::function<Tensor()> home = {});
  static const std::shared_ptr<GradientSlot>& of(const Var& var) { return var.slot_; }

  // A buffer that the caller must now write in full.
  Destination destination();
  // Adds a finished gradient. The first is only borrowed, so a residual add copies nothing.
  void add(const Tensor& gradient);

  // The op that made the value will round its gradient to this type. If there turns out to be only
  // one gradient to add, it may come in that type, and stays so.
  void will_round_to(DType dtype) { rounded_dtype_ = dtype; }
  DType type_needed() const { return written_ ? dtype_ : rounded_dtype_; }

  Tensor gradient() const { return written_ ? buffer_ : Tensor(); }
  // Hands over the gradient and leaves the slot empty.
  Tensor take();

 private:
  Shape shape_;
  DType dtype_ = DType::kF32, rounded_dtype_ = DType::kF32;
  std::function<Tensor()> home_;
  Tensor buffer_;
  bool written_ = false;
  bool borrowed_ = false;
};

}  // namespace tapeformer
