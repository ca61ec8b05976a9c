#include "nn/sublayers.h"

namespace tapeformer {
namespace {

using Parts = std::vector<Linear::Part>;

template <typename T>
T for_layer(const std::vector<T>& pattern, const BlockOptions& block) {
  return pattern[block.layer % pattern.size()];
}

Parts keys_and_values(const Heads& heads, const BlockOptions& block, Parts before = {}) {
  before.push_back({heads.key_width()});
  before.push_back({heads.key_width(), block.branch_gain});
  return before;
}

Linear writer(const Module& parent, std::string_view name, int64_t inputs,
              const ModelConfig& config, const BlockOptions& block) {
  return {parent,
          name,
          inputs,
          Parts{{config.width, block.branch_gain * block.output_gain}},
          {config.bias, config.init}};
}

}  // namespace

Attention::Attention(const Module& parent, std::string_view name, const ModelConfig& config,
                     const BlockOptions& block, Source source)
    : Module(parent, name),
      heads_(config.head_layout()),
      scale_(config.score_scale()),
      window_(for_layer(config.window, block)),
      norm_options_{config.norm, static_cast<float>(config.norm_eps)},
      input_(*this, source == kSelf ? "qkv" : "query", config.width,
             source == kSelf ? keys_and_values(heads_, block, {{heads_.query_width()}})
                             : Parts{{heads_.query_width()}},
             {config.bias, config.init}),
      output_(writer(*this, "out", heads_.query_width(), config, block)) {
  if (source == kMemory) {
    memory_keys_values_.emplace(*this, "key_value", config.width, keys_and_values(heads_, block),
                                LinearOptions{config.bias, config.init});
    return;
  }
  if (config.positions == Positions::kRope) rope_base_ = for_layer(config.rope_base, block);
  if (config.qk_norm != QueryKeyNorm::kNone) {
    const auto gain = [&](std::string_view role, int64_t all_heads) {
      const int64_t width = config.qk_norm == QueryKeyNorm::kHead ? heads_.size : all_heads;
      return declare(role, {width}, ParameterGroup::kVector, Init{Init::kConstant, 1});
    };
    query_gain_ = gain("query_norm.weight", heads_.query_width());
    key_gain_ = gain("key_norm.weight", heads_.key_width());
  }
}

Var Attention::operator()(const Var& x, const Pass& pass) const {
  return output_(memory_keys_values_ ? attend_to_memory(x, pass) : attend_to_self(x, pass));
}

Var Attention::attend_to_self(const Var& x, const Pass& pass) const {
  Var qkv = input_(x);  // [batch, length, Q | K | V]
  if (query_gain_) qkv = query_key_norm(qkv, heads_, query_gain_, key_gain_, norm_options_);
  if (rope_base_) qkv = rope(qkv, {heads_, *rope_base_, pass.mask.first_query});
  const Var keys_values = pass.cache != nullptr
                              ? Var(pass.cache->append(name(), qkv.value(), 2 * heads_.key_width()))
                              : qkv;
  AttentionOptions options{heads_, scale_, pass.mask};
  options.mask.window = window_;
  return attention(qkv, keys_values, options, pass.relative_bias);
}

// The memory is given on the first cached pass only. After that its projection is in the cache.
Var Attention::attend_to_memory(const Var& x, const Pass& pass) const {
  Var keys_values;
  if (pass.memory) keys_values = (*memory_keys_values_)(pass.memory);
  if (pass.cache != nullptr) {
    Tensor& cached = pass.cache->keys_values_[name()];
    if (keys_values) cached = keys_values.value();
    keys_values = Var(cached);
  }
  return attention(input_(x), keys_values, {heads_, scale_, {.key_lengths = pass.memory_lengths}});
}

FeedForward::FeedForward(const Module& parent, std::string_view name, const ModelConfig& config,
                         const BlockOptions& block)
    : Module(parent, name),
      activation_(config.activation),
      up_(*this, "up", config.width,
          Parts(is_gated(activation_) ? 2 : 1, {config.inner_width(), block.branch_gain}),
          {config.bias, config.init}),
      down_(writer(*this, "down", config.inner_width(), config, block)) {}

// The first bias joins the activation, whose backward pass then gets its gradient for free.
Var FeedForward::operator()(const Var& x) const {
  return down_(activation(activation_, linear(x, up_.weight()), up_.bias()));
}

}  // namespace tapeformer
