#include "train/models/pooling_block.h"

#include <fmt/format.h>

#include <algorithm>

namespace tapeformer {

bool needs_pooling_block(const ModelConfig& before, const ModelConfig& now) {
  const Heads heads = now.head_layout();
  const bool is_like_bert =
      now.family == Family::kEncoder && now.norm_placement == NormPlacement::kPost &&
      now.block == ModelConfig().block && now.residual == ResidualKind::kAdd && now.experts == 1 &&
      now.inner_width() > 0 && heads.key_width() == now.width && !now.layer_scale &&
      !now.base_layers && now.attention_gate == AttentionGate::kNone;
  const bool can_attend_evenly = now.positions != Positions::kRelative && !now.relative_bias &&
                                 now.window == ModelConfig().window;
  return is_like_bert && can_attend_evenly && now.pooling == Pooling::kFirst &&
         before.pooling != Pooling::kFirst;
}

std::string wire_pooling_block(const Transformer& model) {
  constexpr float kGain = 8;  // twice over, and still far from the limit of f16
  const int64_t width = model.config().width;
  std::string block = fmt::format("encoder.blocks.{}.", model.config().layers - 1);
  const auto cleared = [&](const char* name) {
    const std::span<float> values =
        model.parameters().find(block + name).var().value().mutable_floats();
    std::ranges::fill(values, 0.0F);
    return values;
  };
  cleared("ffn.down.weight");
  const std::span<float> values = cleared("attention.qkv.weight").last(width * width),
                         out = cleared("attention.out.weight");
  for (int64_t i = 0; i < width; ++i) values[i * (width + 1)] = out[i * (width + 1)] = kGain;
  return block;
}

}  // namespace tapeformer
