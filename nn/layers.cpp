#include "nn/layers.h"

#include <cmath>

#include "autograd/ops/mixing.h"
#include "autograd/tape.h"
#include "core/random.h"

namespace tapeformer {
namespace {

Init weight_init(InitScheme scheme, int64_t inputs, const Linear::Part& part) {
  const auto over_root = [&](int64_t n) { return part.gain / std::sqrt(static_cast<float>(n)); };
  if (scheme == InitScheme::kFanIn) return {Init::kUniform, over_root(inputs)};
  if (scheme == InitScheme::kXavier) {
    return {Init::kNormal, std::sqrt(2.0F) * over_root(inputs + part.outputs)};
  }
  return {Init::kNormal, 0.02F * part.gain};
}

}  // namespace

Linear::Linear(const Module& parent, std::string_view name, int64_t inputs,
               const std::vector<Part>& parts, const LinearOptions& options)
    : Module(parent, name) {
  std::vector<ParameterSpec::Part> weights;
  std::vector<ParameterSpec::Part> biases;
  int64_t outputs = 0;
  for (const Part& part : parts) {
    weights.push_back({part.outputs, weight_init(options.init, inputs, part)});
    // Only PyTorch's scheme draws the biases, and a gain leaves them alone.
    const bool drawn = options.init == InitScheme::kFanIn;
    biases.push_back(
        {part.outputs, drawn ? weight_init(options.init, inputs, {part.outputs}) : Init()});
    outputs += part.outputs;
  }
  weight_ = declare("weight", {outputs, inputs}, options.group, weights);
  if (options.bias) bias_ = declare("bias", {outputs}, ParameterGroup::kVector, biases);
  add_cost({.saved_operands = static_cast<double>(inputs)});
  if (!name.empty()) declare_adapter();  // a nameless one only declares another's weight
}

Linear::Linear(const Module& parent, std::string_view name, Parameter weight, Parameter bias)
    : Module(parent, name), weight_(std::move(weight)), bias_(std::move(bias)) {
  // A matrix that has another use too could not have its adapter merged into it.
  if (weight_.spec().name == this->name() + ".weight") declare_adapter();
}

void Linear::declare_adapter() {
  const Adapters* wanted = adapters();
  if (wanted == nullptr) return;
  const Shape& shape = weight_.spec().shape;
  lora_a_ = declare("lora_a", {wanted->rank, shape[1]}, ParameterGroup::kMatrix,
                    weight_init(InitScheme::kFanIn, shape[1], {}));
  lora_b_ = declare("lora_b", {shape[0], wanted->rank}, ParameterGroup::kMatrix, Init());
  lora_scale_ = wanted->scale;
}

Var Linear::operator()(const Var& x) const { return product(x, bias_, Precision::operands()); }

// The activation's backward pass sums the bias's gradient while it has the rows at hand.
Var Linear::operator()(const Var& x, Activation kind) const {
  return activation(kind, product(x, {}, Precision::operands()), bias_);
}

Var Linear::of_normalised(const Var& x, float epsilon) const {
  const Var weight =
      is_adapted() ? weight_.var() + matmul(lora_b_, lora_a_) * lora_scale_ : weight_.var();
  return normed_linear(x, weight, epsilon);
}

Var Linear::product(const Var& x, const Var& bias, DType dtype) const {
  Var y = linear(x, weight_, bias, dtype);
  return is_adapted() ? y + linear(linear(x, lora_a_) * lora_scale_, lora_b_, {}, dtype) : y;
}

Embedding::Embedding(const Module& parent, std::string_view name, int64_t rows, int64_t width,
                     float deviation, bool lazy)
    : Module(parent, name),
      weight_(declare({.name = "weight",
                       .shape = {rows, width},
                       .group = ParameterGroup::kEmbedding,
                       .parts = {{rows, Init{Init::kNormal, deviation}}},
                       .lazy = lazy})) {}

LayerNorm::LayerNorm(const Module& parent, std::string_view name, int64_t width,
                     const LayerNormOptions& options)
    : Module(parent, name),
      options_(options),
      gain_(declare("weight", {width}, ParameterGroup::kVector, Init{Init::kConstant, 1})) {
  if (options.bias && options.kind != NormKind::kRmsNorm) {
    bias_ = declare("bias", {width}, ParameterGroup::kVector, Init());
  }
  if (options.kind == NormKind::kDynamicTanh) {
    alpha_ = declare("alpha", {1}, ParameterGroup::kVector, Init{Init::kConstant, 0.5F});
    add_cost({.saved_floats = 2 * static_cast<double>(width)});
  }
  add_cost({.saved_floats = static_cast<double>(width)});
}

Var LayerNorm::operator()(const Var& x, DType dtype) const {
  if (!alpha_) return norm(x, gain_, bias_, {options_.kind, options_.epsilon, 1, dtype});
  const Var y = tanh(x * alpha_) * gain_;
  return cast(bias_ ? y + bias_ : y, dtype);
}

SumAndNorm LayerNorm::operator()(const Var& stream, float stream_scale, const Var& branch,
                                 DType dtype) const {
  if (alpha_) {
    const Var sum = (stream_scale == 1 ? stream : stream_scale * stream) + branch;
    return {sum, (*this)(sum, dtype)};
  }
  return add_norm(stream, branch, gain_, bias_,
                  {options_.kind, options_.epsilon, stream_scale, dtype});
}

Dropout::Dropout(const Module& parent, std::string_view name, double rate)
    : Module(parent, name),
      rate_(static_cast<float>(rate)),
      site_(static_cast<uint32_t>(Random(0).fork(this->name()).bits())) {}

}  // namespace tapeformer
