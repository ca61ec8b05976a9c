#include "nn/transformer.h"

#include "autograd/tape.h"
#include "core/check.h"
#include "nn/induction.h"
#include "nn/inputs.h"
#include "nn/mup.h"
#include "nn/pooling.h"
#include "nn/promises.h"
#include "nn/stack.h"

namespace tapeformer {
namespace {

ModelConfig checked(ModelConfig config) {
  config.validate();
  if (!config.vocab_size) {
    throw ConfigError({"model.vocab_size"}, "a model needs data.path or model.vocab_size");
  }
  return config;
}

ModelConfig for_encoder(ModelConfig config) {
  config.context = config.source_context();
  config.positions = config.encoder_positions.value_or(config.positions);
  return config;
}

}  // namespace

Transformer::Transformer(const ModelConfig& config, const HeadMaker& make_head,
                         const Adapters& adapters)
    : config_(checked(config)),
      root_(parameters_, adapters),
      embedding_(root_, "embedding", *config.vocab_size, config.width, embedding_deviation(config)),
      input_(make_input_layer(root_, config, embedding_)),
      token_input_(token_input_layer(config, embedding_)),
      head_dropout_(root_, "head.dropout", config.labels.empty() ? 0 : config.dropout) {
  if (config.family == Family::kEncoderDecoder)
    encoder_ = std::make_unique<Stack>(root_, parameters_, for_encoder(config), Stack::kEncoder);
  stack_ = std::make_unique<Stack>(
      root_, parameters_, config,
      config.family == Family::kEncoder ? Stack::kEncoder : Stack::kDecoder);
  head_ = make_head(root_, config_, embedding_);
  parameters_.revise(std::bind_front(scale_for_width, config));
  if (config.induction_init)
    parameters_.after_initializing([this] { wire_induction_head(config_, parameters_); });
}

Transformer::~Transformer() = default;

Var Transformer::operator()(const ModelInput& input, KvCache* cache) const {
  // Hooks, routers and mixed streams all expect every position.
  const bool first_only = config_.pooling == Pooling::kFirst && input.hooks == nullptr &&
                          config_.experts <= 1 && config_.residual == ResidualKind::kAdd &&
                          stack_->block_traits().first_only;
  const Var x = pool(hidden(input, cache, first_only), input.tokens.lengths, config_.pooling);
  return head(head_dropout_(x, input.dropout_keys), input.hooks);
}

Var Transformer::hidden(const ModelInput& input, KvCache* cache) const {
  return hidden(input, cache, false);
}

Var Transformer::hidden(const ModelInput& input, KvCache* cache, bool first_only) const {
  check(cache == nullptr || config_.family != Family::kEncoder,
        "an encoder's tokens all see each other, so it cannot use a cache");
  // A loss may make several passes. Only the first on the tape completes the gradients, as its
  // backward pass runs last.
  Pass pass{.dropout_keys = input.dropout_keys,
            .auxiliary = input.auxiliary,
            .recompute = input.recompute,
            .gradients_ready = Tape::is_blank() ? input.gradients_ready : nullptr,
            .hooks = input.hooks};
  if (encoder_ && (cache == nullptr || cache->length() == 0)) {
    pass.memory = input.memory ? Var(input.memory) : encode(input.source, pass);
    if (cache != nullptr) cache->state("memory_lengths") = input.source.lengths;
  }
  pass.memory_lengths = cache != nullptr ? cache->state("memory_lengths") : input.source.lengths;
  pass.cache = cache;
  pass.first_only = first_only;
  Var x = (*stack_)(token_input_(input.tokens, pass), input.tokens, pass);
  if (cache != nullptr) cache->length_ += x.shape()[1];
  if (input.hooks != nullptr) input.hooks->check_all_met();
  return x;
}

Var Transformer::head(const Var& hidden, const Hooks* hooks) const {
  if (hooks == nullptr) return head_(hidden);
  return Pass{.hooks = hooks}.hook(Module(root_, "head"), Site::kLogits, head_(hidden));
}

bool Transformer::can_use_cache() const {
  if (!stack_->block_traits().cache || config_.family == Family::kEncoder) return false;
  if (!cache_checked_) check_cache(*this);
  cache_checked_ = true;
  return true;
}

bool Transformer::can_pad_left() const {
  if (!pads_left_.load()) pads_left_ = can_use_cache() && left_padding_is_hidden(*this);
  return pads_left_.load() == true;
}

std::vector<const Stack*> Transformer::stacks() const {
  if (encoder_) return {encoder_.get(), stack_.get()};
  return {stack_.get()};
}

Var Transformer::encode(const Sequences& text) const { return encode(text, {}); }

Var Transformer::encode(const Sequences& source, const Pass& pass) const {
  return (encoder_ ? *encoder_ : *stack_)(input_(source, pass), source, pass);
}

}  // namespace tapeformer
