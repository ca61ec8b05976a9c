#include "nn/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

namespace tapeformer {
namespace {

void need(bool holds, std::vector<std::string> keys, const std::string& message) {
  if (!holds) throw ConfigError(std::move(keys), message);
}

// "9", or "9 (model.width 36 / model.heads 4)" if it follows from those keys.
std::string describe_head_size(const ModelConfig& config) {
  if (config.head_size) return fmt::format("{} (model.head_size)", *config.head_size);
  return fmt::format("{} (model.width {} / model.heads {})", config.head_layout().size,
                     config.width, config.heads);
}

// Each key has a range of its own, but their products can still be too large to declare or to
// count in 64 bits. The sizes here are estimates, in floating point so that they cannot overflow.
void check_size(const ModelConfig& config) {
  constexpr double kMostFfns = 250'000;
  constexpr double kLargestCount = 1e15;
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const bool two_stacks = config.family == Family::kEncoderDecoder;
  const char* depth = two_stacks ? "model.layers, model.encoder_layers" : "model.layers";
  const double blocks = real(config.layers) + real(config.source_layers());
  need(blocks * real(config.experts) <= kMostFfns,
       {"model.layers", "model.encoder_layers", "model.experts"},
       fmt::format("{} blocks of {} experts make {:.0f} FFNs, and the limit is {}. Lower {} or "
                   "model.experts",
                   blocks, config.experts, blocks * real(config.experts), kMostFfns, depth));

  const Heads heads = config.head_layout();
  const double attentions = blocks + (two_stacks ? real(config.layers) : 0);
  const double queries = attentions * real(heads.queries) * real(heads.size);
  const double keys = attentions * real(heads.keys) * real(heads.size);
  const double ffn_columns = blocks * (real(config.experts) + real(config.shared_experts)) *
                             (is_gated(config.activation) ? 3 : 2) * real(config.inner_width());
  const double parameters = real(config.width) * (2 * queries + 2 * keys + ffn_columns);
  need(parameters <= kLargestCount,
       {"model.layers", "model.encoder_layers", "model.width", "model.ffn_width", "model.heads",
        "model.head_size", "model.experts", "model.shared_experts"},
       fmt::format("the model would have about {:.1e} parameters, and the limit is {:.0e}. Lower "
                   "{}, model.width{}{}{}",
                   parameters, kLargestCount, depth, config.ffn_width ? ", model.ffn_width" : "",
                   config.head_size ? ", model.heads, model.head_size" : "",
                   config.experts > 1 ? ", model.experts or model.shared_experts" : ""));
  const double scores = 2 * queries * real(config.context);
  need(scores <= kLargestCount,
       {"model.layers", "model.encoder_layers", "model.context", "model.heads", "model.head_size",
        "model.width"},
       fmt::format("attention would take up to {:.1e} multiplications for each token, and the "
                   "limit is {:.0e}. Lower {}, model.context or the head size, which is {}",
                   scores, kLargestCount, depth, describe_head_size(config)));
}

bool is_among(NormPlacement placement, std::initializer_list<NormPlacement> placements) {
  return std::ranges::count(placements, placement) > 0;
}

void check_residual(const ModelConfig& config) {
  const bool adds = config.residual == ResidualKind::kAdd;
  need(adds || !is_among(config.norm_placement, {NormPlacement::kDeepNorm, NormPlacement::kKeel}),
       {"model.residual", "model.norm_placement"},
       fmt::format("model.norm_placement: {} scales the residual, so it needs model.residual: add",
                   config.norm_placement == NormPlacement::kKeel ? "keel" : "deepnorm"));
  need(adds || config.residual == ResidualKind::kNone || !config.normalises_stream(),
       {"model.residual", "model.norm_placement"},
       "model.residual: hc, mhc and attention rebuild the stream that model.norm_placement: post, "
       "mix and hybrid would normalise. Use pre, scaled, sandwich or output");
  need(!config.parallel_residual || (adds && !config.normalises_stream()),
       {"model.parallel_residual", "model.residual", "model.norm_placement"},
       "model.parallel_residual adds a block's updates to one stream, so it needs model.residual: "
       "add, and model.norm_placement: pre, scaled, sandwich, output or none");
  need(config.first_norm ||
           is_among(config.norm_placement,
                    {NormPlacement::kPre, NormPlacement::kScaled, NormPlacement::kSandwich}),
       {"model.first_norm", "model.norm_placement"},
       "model.first_norm: false needs model.norm_placement: pre, scaled or sandwich");
  need(config.layer_scale != 0.0 || !config.zero_init_outputs,
       {"model.layer_scale", "model.zero_init_outputs"},
       "with model.layer_scale: 0 and model.zero_init_outputs, each keeps the other's gradient at "
       "zero, so no block would learn. Use one of them");
}

}  // namespace

Heads ModelConfig::head_layout() const {
  return {heads, kv_heads.value_or(heads), head_size.value_or(width / heads)};
}

RopeOptions ModelConfig::rope_options(int64_t layer) const {
  RopeOptions options{head_layout(), rope_base[layer % rope_base.size()]};
  options.fraction = rope_fraction;
  if (!rope_scaling.empty())
    options.scaling = {rope_scaling[0], rope_scaling[1], rope_scaling[2], rope_scaling[3]};
  return options;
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

int64_t ModelConfig::stream_count() const {
  const bool widens = residual == ResidualKind::kHyperConnections ||
                      residual == ResidualKind::kPlainHyperConnections;
  return widens ? residual_streams : 1;
}

bool ModelConfig::normalises_stream() const {
  using enum NormPlacement;
  return is_among(norm_placement, {kPost, kDeepNorm, kMix, kHybrid, kKeel});
}

bool ModelConfig::has_final_norm() const {
  using enum NormPlacement;
  return final_norm.value_or(!is_among(norm_placement, {kPost, kDeepNorm, kKeel, kNone}));
}

// The head's transform has no second matrix to gate.
Activation ModelConfig::head_activation() const {
  if (activation == Activation::kGeGluExact) return Activation::kGelu;
  return is_gated(activation) ? Activation::kGeluTanh : activation;
}

void ModelConfig::validate() const {
  for (const auto& [key, value] : {std::pair("model.layers", layers),
                                   {"model.encoder_layers", encoder_layers.value_or(1)},
                                   {"model.heads", heads},
                                   {"model.kv_heads", kv_heads.value_or(1)},
                                   {"model.head_size", head_size.value_or(1)},
                                   {"model.width", width},

                                   {"model.context", context},
                                   {"model.encoder_context", source_context()},
                                   {"model.base_width", base_width.value_or(1)},
                                   {"model.base_layers", base_layers.value_or(1)},
                                   {"model.experts", experts}}) {
    need(value > 0, {key}, fmt::format("{} must be at least one, not {}", key, value));
  }
  need(inner_width() > 0 || (inner_width() == 0 && experts == 1),
       {"model.ffn_width", "model.experts"},
       "model.ffn_width must be positive, or 0 for a model with no FFN and so no model.experts");
  need(!rope_base.empty() && !window.empty(), {"model.rope_base", "model.window"},
       "model.rope_base and model.window each need at least one value");
  need(head_size || width % heads == 0, {"model.heads", "model.width"},
       fmt::format("model.heads ({}) does not divide model.width ({}). Change one of them, or set "
                   "model.head_size",
                   heads, width));
  const Heads layout = head_layout();
  need(heads % layout.keys == 0, {"model.kv_heads", "model.heads"},
       fmt::format("model.kv_heads ({}) must divide model.heads ({})", layout.keys, heads));
  need(positions != Positions::kRope || layout.size % 2 == 0,
       {"model.positions", "model.head_size", "model.heads", "model.width"},
       fmt::format("model.positions: rope rotates pairs of columns, but the head size is {}. {}",
                   describe_head_size(*this),
                   head_size ? "Make it even"
                             : "Change one of them so that it is even, or set model.head_size"));
  const auto turned = static_cast<int64_t>(rope_fraction * static_cast<double>(layout.size));
  need(positions != Positions::kRope || (turned > 0 && turned <= layout.size && turned % 2 == 0),
       {"model.rope_fraction", "model.head_size", "model.heads", "model.width"},
       fmt::format("model.rope_fraction: {} leaves RoPE {} of a head's {} columns, and it needs an "
                   "even number from 2 to all of them",
                   rope_fraction, turned, layout.size));
  need(positions != Positions::kSinusoidal || width % 2 == 0, {"model.positions", "model.width"},
       fmt::format("model.positions: sinusoidal needs an even model.width, not {}", width));
  need(!span_positions || (positions == Positions::kLearned && family == Family::kPrefix),
       {"model.span_positions", "model.positions", "model.family"},
       "model.span_positions is GLM's second table, and needs model.positions: learned and "
       "model.family: prefix");
  need(!encoder_layers || family == Family::kEncoderDecoder,
       {"model.encoder_layers", "model.family"},
       "model.encoder_layers is for model.family: encoder_decoder. Use model.layers");
  need(family == Family::kEncoderDecoder ||
           (!encoder_context && !encoder_positions && mel_bins == 0),
       {"model.encoder_context", "model.encoder_positions", "model.mel_bins", "model.family"},
       "model.encoder_context, model.encoder_positions and model.mel_bins are for model.family: "
       "encoder_decoder");
  if (encoder_positions) {
    ModelConfig encoder = *this;
    encoder.positions = *std::exchange(encoder.encoder_positions, std::nullopt);
    encoder.validate();
  }
  check_residual(*this);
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
  need(
      rope_scaling.empty() || (rope_scaling.size() == 4 && rope_scaling[1] < rope_scaling[2] &&
                               positions == Positions::kRope),
      {"model.rope_scaling", "model.positions"},
      "model.rope_scaling is [factor, low, high, original context], with low under high, and needs "
      "model.positions: rope");
  need(std::set(labels.begin(), labels.end()).size() == labels.size(), {"model.labels"},
       "model.labels has a name twice");
  need((!base_width && !base_layers) || (residual == ResidualKind::kAdd && experts == 1),
       {"model.base_width", "model.base_layers", "model.residual", "model.experts"},
       "model.base_width and model.base_layers have no rule for model.experts, or for a "
       "model.residual other than add");
  need(!base_layers || !normalises_stream(), {"model.base_layers", "model.norm_placement"},
       "model.base_layers has no rule for model.norm_placement: post, deepnorm, mix, hybrid or "
       "keel");
  need(!induction_init || (family == Family::kDecoder && positions == Positions::kRope &&
                           layers >= 2 && layout.size >= 8 && width >= 8),
       {"model.induction_init", "model.family", "model.positions", "model.layers"},
       "model.induction_init needs a decoder with model.positions: rope, two layers or more, and a "
       "width and head size of 8 or more. Set it to false");
  need(!induction_init || rope_fraction == 1, {"model.induction_init", "model.rope_fraction"},
       "model.induction_init needs model.rope_fraction: 1. Set it to false");
  check_size(*this);
}

}  // namespace tapeformer
