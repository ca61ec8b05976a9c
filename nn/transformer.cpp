#include "nn/transformer.h"

#include "core/check.h"
#include "nn/stack.h"

namespace tapeformer {
namespace {

const ModelConfig& checked(const ModelConfig& config) {
  config.validate();
  if (!config.vocab_size) {
    throw ConfigError({"model.vocab_size"}, "a model needs data.path or model.vocab_size");
  }
  return config;
}

// The head's transform has no second matrix to gate.
Activation ungated(Activation kind) { return is_gated(kind) ? Activation::kGeluTanh : kind; }

}  // namespace

Transformer::Transformer(const ModelConfig& config)
    : config_(checked(config)),
      embedding_(Module(parameters_), "embedding", *config.vocab_size, config.width,
                 embedding_deviation(config)) {
  const Module root(parameters_);
  if (config.family == Family::kEncoderDecoder) {
    encoder_ = std::make_unique<Stack>(root, config_, Stack::kEncoder);
  }
  stack_ = std::make_unique<Stack>(
      root, config_, config.family == Family::kEncoder ? Stack::kEncoder : Stack::kDecoder);

  const Module head(root, "head");
  if (config.has_head_transform()) {
    head_transform_.emplace(head, "transform", config.width, config.width,
                            LinearOptions{config.bias, config.init, ParameterGroup::kHead});
    head_norm_.emplace(head, "norm", config);
  }
  const std::vector<Linear::Part> outputs = {
      {*config.vocab_size, config.zero_init_outputs ? 0.0F : 1.0F}};
  head_weight_ = config.tie_embeddings ? embedding_.weight()
                                       : Linear(root, "head", config.width, outputs,
                                                {false, config.init, ParameterGroup::kHead})
                                             .weight();
  if (config.has_head_bias()) {
    head_bias_ = head.declare("bias", {*config.vocab_size}, ParameterGroup::kVector, Init());
  }
}

Transformer::~Transformer() = default;

Var Transformer::embed(const Sequences& sequences) const {
  const Shape& shape = sequences.ids.shape();
  check(shape.rank() == 2 && shape.elements() > 0,
        "a model reads ids of [batch, length], not {}. An encoder-decoder needs a source too",
        shape);
  return embedding_(sequences.ids, static_cast<float>(config_.embedding_scale));
}

Var Transformer::hidden(const ModelInput& input, KvCache* cache) const {
  check(cache == nullptr || config_.family != Family::kEncoder,
        "an encoder's tokens all see each other, so it cannot use a cache");
  Pass pass{.dropout_keys = input.dropout_keys,
            .balance = input.balance,
            .recompute = input.recompute,
            .gradients_ready = input.gradients_ready};
  if (encoder_ && (cache == nullptr || cache->length() == 0)) {
    pass.memory = (*encoder_)(embed(input.source), input.source, pass);
    if (cache != nullptr) cache->source_lengths_ = input.source.lengths;
  }
  pass.memory_lengths = cache != nullptr ? cache->source_lengths_ : input.source.lengths;
  pass.cache = cache;
  Var x = (*stack_)(embed(input.tokens), input.tokens, pass);
  if (cache != nullptr) cache->length_ += x.shape()[1];
  return x;
}

Var Transformer::head(const Var& hidden) const {
  Var x = hidden;
  if (head_transform_) {
    x = (*head_norm_)(activation(ungated(config_.activation), (*head_transform_)(x)));
  }
  return linear(x, head_weight_, head_bias_, DType::kF32);
}

Var Transformer::encode(const Sequences& text) const {
  return (encoder_ ? *encoder_ : *stack_)(embed(text), text, {});
}

}  // namespace tapeformer
