#include "autograd/gradient_slot.h"

#include "core/check.h"
#include "core/kernels.h"
#include "core/tensor_internals.h"

namespace tapeformer {

Var GradientSlot::attach(Tensor value, std::function<Tensor()> home) {
  Var var(std::move(value));
  var.slot_ = std::make_shared<GradientSlot>();
  var.slot_->shape_ = var.shape();
  var.slot_->dtype_ = var.slot_->rounded_dtype_ = var.value().dtype();
  var.slot_->home_ = std::move(home);
  return var;
}

Destination GradientSlot::destination() {
  if (!written_) buffer_ = home_ ? home_() : Tensor::empty(shape_, dtype_);
  buffer_ = buffer_.to(dtype_);
  if (borrowed_ && TensorInternals::is_shared(buffer_)) buffer_ = buffer_.clone();
  borrowed_ = false;
  return {buffer_, std::exchange(written_, true)};
}

void GradientSlot::add(const Tensor& gradient) {
  check(gradient.shape() == shape_, "backward: a gradient of shape {} for a value of shape {}",
        gradient.shape(), shape_);
  if (written_ || home_ || (gradient.dtype() != dtype_ && gradient.dtype() != rounded_dtype_)) {
    kernels().combine({.a = gradient, .out = destination()});
    return;
  }
  buffer_ = gradient;
  written_ = borrowed_ = true;
}

Tensor GradientSlot::take() {
  written_ = borrowed_ = false;
  return std::exchange(buffer_, {});
}

Var Var::leaf(Tensor value) {
  check(value && value.dtype() != DType::kI32, "a leaf needs an f32 or bf16 tensor");
  return GradientSlot::attach(std::move(value));
}

Tensor Var::gradient() const { return slot_ ? slot_->gradient() : Tensor(); }

void Var::clear_gradient() const {
  if (slot_) slot_->take();
}

}  // namespace tapeformer
