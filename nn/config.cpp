#include "nn/config.h"

#include <fmt/format.h>

#include <cmath>

namespace tapeformer {

Heads ModelConfig::head_layout() const {
  return {heads, kv_heads.value_or(heads), head_size.value_or(width / heads)};
}

// A gated FFN has three matrices, so two thirds of the usual width keeps its parameter count.
int64_t ModelConfig::inner_width() const {
  return ffn_width.value_or(is_gated(activation) ? (8 * width / 3 + 31) / 32 * 32 : 4 * width);
}

int64_t ModelConfig::source_layers() const {
  return family == Family::kEncoderDecoder ? encoder_layers.value_or(layers) : 0;
}

float ModelConfig::score_scale() const {
  return static_cast<float>(attention_scale.value_or(1 / std::sqrt(head_layout().size)));
}

bool ModelConfig::normalises_stream() const {
  return norm_placement == NormPlacement::kPost || norm_placement == NormPlacement::kDeepNorm;
}

void ModelConfig::validate() const {
  const auto need = [](bool holds, std::vector<std::string> keys, const std::string& message) {
    if (!holds) throw ConfigError(std::move(keys), message);
  };
  need(layers > 0 && heads > 0 && width > 0 && context > 0 && kv_heads.value_or(1) > 0 &&
           !rope_base.empty() && !window.empty(),
       {}, "a model needs at least one layer, head, column, position, RoPE base and window");
  need(head_size || width % heads == 0, {"model.heads", "model.width"},
       fmt::format("model.heads ({}) does not divide model.width ({}). Change one of them, or set "
                   "model.head_size",
                   heads, width));
  const Heads layout = head_layout();
  need(heads % layout.keys == 0, {"model.kv_heads", "model.heads"},
       fmt::format("model.kv_heads ({}) must divide model.heads ({})", layout.keys, heads));
  need(positions != Positions::kRope || layout.size % 2 == 0,
       {"model.positions", "model.head_size", "model.heads", "model.width"},
       fmt::format("model.positions: rope rotates pairs of columns, but the head size is {}. Make "
                   "model.head_size even",
                   layout.size));
  need(positions != Positions::kSinusoidal || width % 2 == 0, {"model.positions", "model.width"},
       fmt::format("model.positions: sinusoidal needs an even model.width, not {}", width));
  need(!span_positions || (positions == Positions::kLearned && family == Family::kPrefix),
       {"model.span_positions", "model.positions", "model.family"},
       "model.span_positions is GLM's second table, and needs model.positions: learned and "
       "model.family: prefix");
  need(!encoder_layers || family == Family::kEncoderDecoder,
       {"model.encoder_layers", "model.family"},
       "model.encoder_layers is for model.family: encoder_decoder. Use model.layers");
  need(residual == ResidualKind::kAdd || norm_placement != NormPlacement::kDeepNorm,
       {"model.residual", "model.norm_placement"},
       "model.norm_placement: deepnorm scales the residual, so it needs model.residual: add");
  need(residual == ResidualKind::kAdd || residual == ResidualKind::kNone || !normalises_stream(),
       {"model.residual", "model.norm_placement"},
       "this model.residual rebuilds the stream that model.norm_placement: post would normalise. "
       "Use pre, sandwich or output");
  need(residual_streams >= 2 && residual_block_size.value_or(1) >= 1,
       {"model.residual_streams", "model.residual_block_size"},
       "model.residual_streams must be 2 or more, and model.residual_block_size 1 or more");
  need(experts_per_token() >= 1 && experts_per_token() <= experts,
       {"model.active_experts", "model.experts"},
       fmt::format("model.active_experts ({}) must be from 1 to model.experts ({})",
                   experts_per_token(), experts));
  need(shared_experts == 0 || (shared_experts > 0 && experts > 1),
       {"model.shared_experts", "model.experts"},
       "model.shared_experts stand beside routed ones, so model.experts must be 2 or more");
}

}  // namespace tapeformer
