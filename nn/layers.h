#pragma once

#include "autograd/ops.h"
#include "nn/config.h"
#include "nn/module.h"

namespace tapeformer {

struct LinearOptions {
  bool bias = true;
  InitScheme init = InitScheme::kNormal;
  ParameterGroup group = ParameterGroup::kMatrix;
};

// y = x W' + b. Every matrix of a model is applied through one of these.
class Linear : public Module {
 public:
  // A group of outputs whose rows are initialised and optimized as a separate matrix. Its initial
  // weights are multiplied by `gain`.
  struct Part {
    int64_t outputs;
    float gain = 1;
  };

  Linear(const Module& parent, std::string_view name, int64_t inputs, int64_t outputs,
         const LinearOptions& options = {})
      : Linear(parent, name, inputs, std::vector<Part>{{outputs}}, options) {}
  // Several projections of one input, such as Q, K and V, packed into one matrix product.
  Linear(const Module& parent, std::string_view name, int64_t inputs,
         const std::vector<Part>& parts, const LinearOptions& options);
  // With parameters that were declared elsewhere, such as a head that shares the token table.
  Linear(const Module& parent, std::string_view name, Parameter weight, Parameter bias);

  // [..., inputs] to [..., outputs], in the type that Precision sets, or in `dtype`.
  Var operator()(const Var& x) const;
  Var operator()(const Var& x, DType dtype) const { return product(x, bias_, dtype); }
  // The same, and then an activation, whose kernel also adds the bias.
  Var operator()(const Var& x, Activation kind) const;
  // On x divided by its RMS, in f32. For a layer with a few outputs and no bias.
  Var of_normalised(const Var& x, float epsilon) const;

  const Parameter& weight() const { return weight_; }  // [outputs, inputs]
  const Parameter& bias() const { return bias_; }

 private:
  void declare_adapter();
  bool is_adapted() const { return lora_a_ && !NoAdapters::active(); }
  Var product(const Var& x, const Var& bias, DType dtype) const;

  Parameter weight_, bias_;
  Parameter lora_a_, lora_b_;
  float lora_scale_ = 0;
};

class Embedding : public Module {
 public:
  // A step updates only those rows of a `lazy` table that it looked up, which suits a large one.
  Embedding(const Module& parent, std::string_view name, int64_t rows, int64_t width,
            float deviation = 0.02F, bool lazy = false);

  Var operator()(const Tensor& ids, float scale = 1) const {
    return embedding(weight_, ids, scale);
  }
  const Parameter& weight() const { return weight_; }

 private:
  Parameter weight_;
};

struct LayerNormOptions {
  NormKind kind = NormKind::kLayerNorm;
  float epsilon = 1e-5F;
  bool bias = true;  // RMSNorm never has one
};

// LayerNorm, RMSNorm, or Dynamic Tanh: gain * tanh(alpha x) + bias, with one trained alpha.
class LayerNorm : public Module {
 public:
  LayerNorm(const Module& parent, std::string_view name, int64_t width,
            const LayerNormOptions& options = {});
  // The config's kind of norm, at the model's width or at another.
  LayerNorm(const Module& parent, std::string_view name, const ModelConfig& config,
            std::optional<int64_t> width = {})
      : LayerNorm(parent, name, width.value_or(config.width),
                  {config.norm, static_cast<float>(config.norm_eps), config.bias}) {}

  Var operator()(const Var& x, DType dtype = DType::kF32) const;
  // stream_scale * stream + branch, and the norm of that.
  SumAndNorm operator()(const Var& stream, float stream_scale, const Var& branch,
                        DType dtype) const;

 private:
  LayerNormOptions options_;
  Parameter gain_, bias_, alpha_;
};

class Dropout : public Module {
 public:
  Dropout(const Module& parent, std::string_view name, double rate);

  // Without keys, as in evaluation, it returns x.
  Var operator()(const Var& x, const Tensor& keys) const {
    return keys ? dropout(x, rate_, keys, site_) : x;
  }

 private:
  float rate_;
  uint32_t site_;
};

}  // namespace tapeformer
