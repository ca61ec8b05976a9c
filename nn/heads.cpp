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

// BERT's matrix, activation and norm.
Head head_transform(const Module& head, const ModelConfig& config) {
  const Linear transform(head, "transform", config.width, config.width,
                         LinearOptions{config.bias, config.init, ParameterGroup::kHead});
  return [transform, norm = LayerNorm(head, "norm", config), kind = config.head_activation()](
             const Var& x) { return norm(activation(kind, transform(x))); };
}

Head pooler_layer(const Module& head, const ModelConfig& config, const LinearOptions& options) {
  return [pooler = Linear(head, "pooler", config.width, config.width, options),
          kind = config.pooler](const Var& x) {
    const Var y = pooler(x, DType::kF32);
    return kind == PoolerActivation::kTanh ? tanh(y) : activation(Activation::kRelu, y);
  };
}

Head label_head(const Module& root, const ModelConfig& config) {
  const Module head(root, "head");
  const LinearOptions options{config.family == Family::kEncoder, InitScheme::kNormal,
                              ParameterGroup::kHead};
  Head first;
  if (config.transforms_before_labels()) {
    first = head_transform(head, config);
  } else if (config.has_pooler()) {
    first = pooler_layer(head, config, options);
  }
  const Linear output(head, "output", config.width, std::ssize(config.labels), options);
  return [first, logits = logits_of(output, config)](const Var& x) {
    return logits(first ? first(x) : x);
  };
}

}  // namespace

Head vocabulary_head(const Module& root, const ModelConfig& config, const Embedding& tokens) {
  const Module head(root, "head");
  const int64_t vocabulary = *config.vocab_size;
  const Head transform = config.has_head_transform() ? head_transform(head, config) : Head();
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

  return [transform, logits = logits_of(Linear(head, "", weight, bias), config)](const Var& x) {
    return logits(transform ? transform(x) : x);
  };
}

Head standard_head(const Module& root, const ModelConfig& config, const Embedding& tokens) {
  if (config.predicts_tokens()) return vocabulary_head(root, config, tokens);
  if (!config.labels.empty()) return label_head(root, config);
  return [normalize = config.normalize](const Var& x) { return normalize ? unit_length(x) : x; };
}

}  // namespace tapeformer
