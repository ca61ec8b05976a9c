// What a model ends in: logits over its vocabulary, logits over labels, or a vector.

#include "nn/mup.h"
#include "nn/pooling.h"
#include "nn/transformer.h"

namespace tapeformer {
namespace {

// Under muP, the logits are divided by the width ratio.
Head logits_of(const Linear& output, const ModelConfig& config) {
  return [output, m = width_ratio(config), cap = static_cast<float>(config.logit_cap)](
             const Var& x) { return soft_cap(output(m == 1 ? x : x * (1 / m), DType::kF32), cap); };
}

Head label_head(const Module& root, const ModelConfig& config) {
  const Module head(root, "head");
  const LinearOptions options{config.family == Family::kEncoder, InitScheme::kNormal,
                              ParameterGroup::kHead};
  std::optional<Linear> pooler;
  if (config.has_pooler()) pooler.emplace(head, "pooler", config.width, config.width, options);
  const Linear output(head, "output", config.width, std::ssize(config.labels), options);
  return [=, kind = config.pooler, logits = logits_of(output, config)](Var x) {
    if (pooler) {
      x = (*pooler)(x, DType::kF32);
      x = kind == PoolerActivation::kTanh ? tanh(x) : activation(Activation::kRelu, x);
    }
    return logits(x);
  };
}

}  // namespace

Head vocabulary_head(const Module& root, const ModelConfig& config, const Embedding& tokens) {
  const Module head(root, "head");
  const int64_t vocabulary = *config.vocab_size;
  std::optional<Linear> transform;
  std::optional<LayerNorm> norm;
  if (config.has_head_transform()) {
    transform.emplace(head, "transform", config.width, config.width,
                      LinearOptions{config.bias, config.init, ParameterGroup::kHead});
    norm.emplace(head, "norm", config);
  }
  Parameter weight = tokens.weight();
  if (config.tie_embeddings) {
    head.add_cost({.multiply_adds = static_cast<double>(vocabulary * config.width)});
  } else {
    const std::vector<Linear::Part> rows = {{vocabulary, config.zero_init_outputs ? 0.0F : 1.0F}};
    weight =
        Linear(head, "", config.width, rows, {false, config.init, ParameterGroup::kHead}).weight();
  }
  Parameter bias;
  if (config.has_head_bias())
    bias = head.declare("bias", {vocabulary}, ParameterGroup::kVector, Init());

  return [=, logits = logits_of(Linear(head, "", weight, bias), config),
          kind = config.head_activation()](const Var& x) {
    return logits(transform ? (*norm)(activation(kind, (*transform)(x))) : x);
  };
}

Head standard_head(const Module& root, const ModelConfig& config, const Embedding& tokens) {
  if (config.predicts_tokens()) return vocabulary_head(root, config, tokens);
  if (!config.labels.empty()) return label_head(root, config);
  return [normalize = config.normalize](const Var& x) { return normalize ? unit_length(x) : x; };
}

}  // namespace tapeformer
