#include "autograd/parameters.h"

#include <algorithm>

#include "autograd/gradient_slot.h"
#include "core/backend.h"
#include "core/check.h"
#include "core/kernels.h"
#include "core/random.h"
#include "core/tensor_internals.h"

namespace tapeformer {
namespace {

Tensor draw(const Init& init, int64_t elements, Random random) {
  if (init.kind == Init::kNormal) return random.normal({elements}, init.scale);
  if (init.kind == Init::kUniform) return random.uniform({elements}, -init.scale, init.scale);
  return Tensor::full({elements}, init.scale);
}

// Each parameter starts on a cache line, also in bf16.
int64_t padded_size(const ParameterSpec& spec) {
  constexpr int64_t kAlignment = 32;
  return (spec.shape.elements() + kAlignment - 1) / kAlignment * kAlignment;
}

}  // namespace

const Var& Parameter::var() const {
  static const Var absent;
  if (!state_) return absent;
  check(static_cast<bool>(state_->var),
        "the parameter {} has no value yet; call initialize on its Parameters first",
        state_->spec.name);
  return state_->var;
}

Parameter Parameters::declare(ParameterSpec spec) {
  check(!values_, "the parameter {} is declared after the others were allocated", spec.name);
  int64_t rows = 0;
  for (const ParameterSpec::Part& part : spec.parts) rows += part.rows;
  check(spec.shape.rank() > 0 && spec.shape.elements() > 0 && rows == spec.shape[0],
        "the parameter {} has the shape {}, and parts of {} rows in all", spec.name, spec.shape,
        rows);
  check(index_.emplace(spec.name, all_.size()).second, "two parameters are named {}", spec.name);
  const int64_t offset = size_;
  check(!__builtin_add_overflow(size_, padded_size(spec), &size_), "there are too many parameters");
  Parameter& parameter = all_.emplace_back();
  parameter.state_ = std::make_shared<Parameter::State>(Parameter::State{std::move(spec), offset});
  if (frozen_size_ > 0) lay_out();
  return parameter;
}

void Parameters::lay_out() {
  int64_t offset = 0;
  for (const bool frozen : {false, true}) {
    frozen_size_ = size_ - offset;
    for (const Parameter& parameter : all_) {
      if (parameter.frozen() != frozen) continue;
      parameter.state_->offset = std::exchange(offset, offset + padded_size(parameter.spec()));
    }
  }
}

void Parameters::revise(const std::function<void(ParameterSpec&)>& change) {
  for (const Parameter& parameter : all_) change(parameter.state_->spec);
}

void Parameters::freeze(const std::function<bool(const ParameterSpec&)>& chosen) {
  std::vector<Tensor> kept;
  for (const Parameter& parameter : all_) {
    parameter.state_->frozen |= chosen(parameter.spec());
    kept.push_back(parameter.state_->var.value());
  }
  lay_out();
  if (!values_) return;
  values_ = {};
  gradients_ = std::make_shared<Tensor>();
  allocate();
  for (size_t i = 0; i < all_.size(); ++i) {
    kernels().combine({.a = kept[i], .out = {all_[i].var().value()}});
  }
}

int64_t Parameters::count_trainable() const {
  int64_t total = 0;
  for (const Parameter& parameter : all_) {
    if (!parameter.frozen()) total += parameter.spec().shape.elements();
  }
  return total;
}

int64_t Parameters::offset_from(size_t index) const {
  while (index < all_.size() && all_[index].frozen()) ++index;
  return index < all_.size() ? all_[index].offset() : trainable_size();
}

Parameter Parameters::find(const std::string& name) const {
  const auto found = index_.find(name);
  return found == index_.end() ? Parameter() : all_[found->second];
}

int64_t Parameters::count(std::string_view prefix) const {
  int64_t total = 0;
  for (const Parameter& parameter : all_) {
    if (parameter.spec().name.starts_with(prefix)) total += parameter.spec().shape.elements();
  }
  return total;
}

void Parameters::allocate() {
  if (values_) return;
  values_ = Tensor::zeros({size_});
  TensorInternals::mark_as_master(values_);
  for (const Parameter& parameter : all_) {
    const auto home = [flat = gradients_, size = trainable_size(), offset = parameter.offset(),
                       shape = parameter.spec().shape] {
      if (!*flat) *flat = Tensor::zeros({size});
      return flat->view(offset, shape);
    };
    const Tensor value = values_.view(parameter.offset(), parameter.spec().shape);
    parameter.state_->var = parameter.frozen() ? Var(value) : GradientSlot::attach(value, home);
  }
}

void Parameters::initialize(uint64_t seed) {
  allocate();
  for (const Parameter& parameter : all_) {
    const ParameterSpec& spec = parameter.spec();
    const Random random = Random(seed).fork("init").fork(spec.name);
    std::span<float> rest = parameter.var().value().mutable_floats();
    for (const ParameterSpec::Part& part : spec.parts) {
      const int64_t elements = spec.shape.with(0, part.rows).elements();
      const Tensor drawn = draw(part.init, elements, random.fork(rest.size()));
      std::ranges::copy(drawn.floats(), rest.begin());
      rest = rest.subspan(elements);
    }
  }
  if (adjust_) adjust_();
  backend().pool.release_free_blocks();
}

const Tensor& Parameters::values() const {
  check(static_cast<bool>(values_), "the parameters have no values yet; call initialize first");
  return values_;
}

const Tensor& Parameters::gradients(int64_t from) const {
  for (const Parameter& parameter : all_) {
    if (parameter.frozen() || parameter.offset() < from || parameter.var().gradient()) continue;
    check(parameter.spec().sparse,
          "the parameter {} got no gradient. Freeze it, or use it in every step: a block must call "
          "each of its layers, even an idle expert, and read any encoder. In C++, a ParameterSpec "
          "can be sparse",
          parameter.spec().name);
    kernels().zero(GradientSlot::of(parameter)->destination().tensor);
  }
  return *gradients_;
}

void Parameters::clear_gradients() const {
  for (const Parameter& parameter : all_) parameter.var().clear_gradient();
}

}  // namespace tapeformer
