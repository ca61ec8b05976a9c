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
  constexpr int64_t kAlignment = 32;  // elements: a cache line, also in bf16
  check(!values_, "the parameter {} is declared after the others were allocated", spec.name);
  int64_t rows = 0;
  for (const ParameterSpec::Part& part : spec.parts) rows += part.rows;
  check(spec.shape.rank() > 0 && spec.shape.elements() > 0 && rows == spec.shape[0],
        "the parameter {} has the shape {}, and parts of {} rows in all", spec.name, spec.shape,
        rows);
  check(index_.emplace(spec.name, all_.size()).second, "two parameters are named {}", spec.name);
  const int64_t offset = size_;
  size_ += (spec.shape.elements() + kAlignment - 1) / kAlignment * kAlignment;
  Parameter& parameter = all_.emplace_back();
  parameter.state_ = std::make_shared<Parameter::State>(Parameter::State{std::move(spec), offset});
  return parameter;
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
    const auto home = [flat = gradients_, size = size_, offset = parameter.offset(),
                       shape = parameter.spec().shape] {
      if (!*flat) *flat = Tensor::zeros({size});
      return flat->view(offset, shape);
    };
    parameter.state_->var =
        GradientSlot::attach(values_.view(parameter.offset(), parameter.spec().shape), home);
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
  backend().pool.release_free_blocks();
}

const Tensor& Parameters::values() const {
  check(static_cast<bool>(values_), "the parameters have no values yet; call initialize first");
  return values_;
}

const Tensor& Parameters::gradients(int64_t from) const {
  for (const Parameter& parameter : all_) {
    if (parameter.offset() < from || parameter.var().gradient()) continue;
    check(parameter.spec().sparse,
          "the parameter {} got no gradient. Use it in the loss, or declare it sparse",
          parameter.spec().name);
    kernels().zero(GradientSlot::of(parameter)->destination().tensor);
  }
  return *gradients_;
}

void Parameters::clear_gradients() const {
  for (const Parameter& parameter : all_) parameter.var().clear_gradient();
}

}  // namespace tapeformer
