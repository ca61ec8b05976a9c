#include "nn/sublayers.h"

#include "nn/attention_sites.h"
#include "nn/positions.h"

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
      cap_(static_cast<float>(config.attention_cap)),
      window_(for_layer(config.window, block)),
      norm_options_{config.norm == NormKind::kDynamicTanh ? NormKind::kRmsNorm : config.norm,
                    static_cast<float>(config.norm_eps)},
      input_(*this, source == kSelf ? "qkv" : "query", config.width,
             source == kSelf ? keys_and_values(heads_, block, {{heads_.query_width()}})
                             : Parts{{heads_.query_width()}},
             {config.bias || config.qkv_bias, config.init}),
      output_(writer(*this, "out", heads_.query_width(), config, block)) {
  const double keys = source == kSelf ? keys_seen(config.context, window_, block.causal)
                                      : static_cast<double>(config.source_context());
  const auto packed = static_cast<double>(heads_.packed_width());
  add_cost({.multiply_adds = 2 * keys * static_cast<double>(heads_.query_width()),
            .saved_operands = packed});
  if (config.attention_gate != AttentionGate::kNone) {
    const bool by_head = config.attention_gate == AttentionGate::kHead;
    gate_.emplace(*this, "gate", config.width, by_head ? heads_.queries : heads_.query_width(),
                  LinearOptions{false, config.init});
    add_cost({.saved_operands = 2 * static_cast<double>(heads_.query_width())});
  }
  if (source == kMemory) {
    memory_keys_values_.emplace(*this, "key_value", config.width, keys_and_values(heads_, block),
                                LinearOptions{config.bias, config.init});
    return;
  }
  if (config.positions == Positions::kRope) rope_ = config.rope_options(block.layer);
  if (config.normalises_queries()) {
    const auto gain = [&](std::string_view role, int64_t all_heads) {
      const int64_t width = config.qk_norm == QueryKeyNorm::kFull ? all_heads : heads_.size;
      return declare(role, {width}, ParameterGroup::kVector, Init{Init::kConstant, 1});
    };
    query_gain_ = gain("query_norm.weight", heads_.query_width());
    key_gain_ = gain("key_norm.weight", heads_.key_width());
    if (config.norm_placement == NormPlacement::kHybrid)
      value_gain_ = gain("value_norm.weight", heads_.size);
    add_cost({.saved_operands = packed});
  }
}

Var Attention::operator()(const Var& x, const Pass& pass, const Var& added_values) const {
  Var mixed =
      memory_keys_values_ ? attend_to_memory(x, pass) : attend_to_self(x, pass, added_values);
  const Shape by_head = {x.shape()[0], x.shape()[1], heads_.queries, heads_.size};
  if (gate_) {  // Qiu et al. 2025
    const Var gates = sigmoid((*gate_)(x));
    const Shape gates_by_head = by_head.with(3, gates.shape()[2] / heads_.queries);
    mixed = reshape(reshape(mixed, by_head) * reshape(gates, gates_by_head), mixed.shape());
  }
  if (pass.is_hooked(*this, Site::kHeads)) {
    if (const Var edited = pass.replacement(*this, Site::kHeads, reshape(mixed, by_head)))
      mixed = reshape(edited, mixed.shape());
  }
  return pass.hook(*this, Site::kOutput, output_(mixed));
}

Var Attention::attend(const Var& queries, const Var& keys_values, const AttentionOptions& options,
                      const Var& relative_bias, const Pass& pass) const {
  Var mixed = attention(queries, keys_values, options, relative_bias);
  hook_attention(*this, pass, [&](DetailLevel level) {
    return attention_detail(queries, keys_values, options, relative_bias, level);
  });
  return mixed;
}

Var Attention::attend_to_self(const Var& x, const Pass& pass, const Var& added_values) const {
  Var qkv = input_(x);  // [batch, length, Q | K | V]
  if (added_values) {
    const DType dtype = qkv.value().dtype();
    const Shape untouched = qkv.shape().with(2, heads_.query_width() + heads_.key_width());
    qkv = qkv + concat({Var(Tensor::zeros(untouched, dtype)), cast(added_values, dtype)}, 2);
  }
  if (query_gain_) qkv = query_key_norm(qkv, heads_, query_gain_, key_gain_, norm_options_);
  if (value_gain_) qkv = with_normalised_values(qkv);
  if (rope_)
    qkv = rope(qkv, {heads_, rope_->base, pass.mask.first_query, rope_->scaling, pass.positions,
                     rope_->fraction});
  const Var keys_values = pass.cache != nullptr
                              ? Var(pass.cache->append(name(), qkv.value(), 2 * heads_.key_width()))
                              : qkv;
  AttentionOptions options{heads_, scale_, pass.mask, cap_};
  options.mask.window = window_;
  return attend(qkv, keys_values, options, pass.relative_bias, pass);
}

Var Attention::with_normalised_values(const Var& qkv) const {
  const Shape& shape = qkv.shape();
  const int64_t first = heads_.query_width() + heads_.key_width();
  const Var values = slice(qkv, 2, first, shape[2]);
  const Var normalised =
      norm(reshape(values, {shape[0], shape[1], heads_.keys, heads_.size}), value_gain_, {},
           {norm_options_.kind, norm_options_.epsilon, 1, qkv.value().dtype()});
  return concat({slice(qkv, 2, 0, first), reshape(normalised, values.shape())}, 2);
}

// The memory is given on the first cached pass only. After that its projection is in the cache.
Var Attention::attend_to_memory(const Var& x, const Pass& pass) const {
  Var keys_values;
  if (pass.memory) keys_values = (*memory_keys_values_)(pass.memory);
  if (pass.cache != nullptr) {
    Tensor& cached = pass.cache->state(name());
    if (keys_values) cached = keys_values.value();
    keys_values = Var(cached);
  }
  return attend(input_(x), keys_values,
                {heads_, scale_, {.key_lengths = pass.memory_lengths}, cap_}, {}, pass);
}

FeedForward::FeedForward(const Module& parent, std::string_view name, const ModelConfig& config,
                         const BlockOptions& block)
    : Module(parent, name),
      activation_(config.activation),
      up_(*this, "up", config.width,
          Parts(is_gated(activation_) ? 2 : 1, {config.inner_width(), block.branch_gain}),
          {config.bias, config.init}),
      down_(writer(*this, "down", config.inner_width(), config, block)) {
  add_cost({.saved_operands = static_cast<double>(up_.weight().spec().shape[0])});
}

Var FeedForward::operator()(const Var& x, const Pass& pass) const {
  const Var neurons = pass.hook(*this, Site::kNeurons, up_(x, activation_));
  return pass.hook(*this, Site::kOutput, down_(neurons));
}

}  // namespace tapeformer
