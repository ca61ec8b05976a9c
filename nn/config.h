#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/options.h"
#include "nn/own_keys.h"

namespace tapeformer {

enum class Family { kDecoder, kPrefix, kEncoder, kEncoderDecoder };
enum class NormPlacement {
  kPre,
  kPost,
  kDeepNorm,
  kSandwich,
  kOutput,
  kNone,
  kScaled,
  kMix,
  kHybrid,
  kKeel
};
enum class Positions { kLearned, kSinusoidal, kRope, kRelative, kNone };
enum class QueryKeyNorm { kNone, kHead, kFull };
enum class AttentionGate { kNone, kHead, kElement };
enum class InitScheme { kGpt2, kNormal, kXavier, kFanIn };
enum class Pooling { kNone, kFirst, kMean, kLast };
enum class PoolerActivation { kTanh, kRelu, kTransform };
enum class InputKind { kText, kAudio };
// kHyperConnections is mHC, whose mixing is constrained.
enum class ResidualKind { kAdd, kNone, kHyperConnections, kAttention, kPlainHyperConnections };

// The `model` section of a config; docs/config.md explains each field. The defaults give a small
// GPT-2. An optional field that is not set follows from the others.
struct ModelConfig {
  Family family = Family::kDecoder;
  int64_t layers = 4;
  std::optional<int64_t> encoder_layers;
  int64_t heads = 4;
  std::optional<int64_t> kv_heads, head_size;
  int64_t width = 128;
  std::optional<int64_t> ffn_width;
  int64_t context = 64;
  std::optional<int64_t> vocab_size;

  NormPlacement norm_placement = NormPlacement::kPre;
  NormKind norm = NormKind::kLayerNorm;
  double norm_eps = 1e-5;
  std::optional<bool> final_norm;
  ResidualKind residual = ResidualKind::kAdd;
  int64_t residual_streams = 4;
  std::optional<int64_t> residual_block_size;
  Activation activation = Activation::kGeluTanh;

  int64_t experts = 1;
  std::optional<int64_t> active_experts;
  int64_t shared_experts = 0;
  Positions positions = Positions::kLearned;
  bool span_positions = false;
  std::vector<double> rope_base = {10000};  // by layer, repeating
  std::vector<int64_t> window = {0};        // by layer, repeating
  QueryKeyNorm qk_norm = QueryKeyNorm::kNone;
  std::optional<double> attention_scale;

  double embedding_scale = 1;
  bool embedding_norm = false;
  int64_t token_types = 0;
  bool tie_embeddings = true;
  std::optional<bool> head_transform, head_bias;

  InitScheme init = InitScheme::kGpt2;
  bool zero_init_outputs = false;
  bool bias = true;
  double dropout = 0;

  std::string block = "standard";  // or a name given to register_block

  bool qkv_bias = false;
  std::vector<double> rope_scaling;  // empty, or the four numbers of a RopeScaling

  // With labels, the head scores those in place of the vocabulary. With pooling, it gives one
  // result for the whole sequence. With pooling alone, that result is the pooled vector.
  std::vector<std::string> labels;
  Pooling pooling = Pooling::kNone;
  PoolerActivation pooler = PoolerActivation::kTanh;
  bool normalize = false;
  // The size at which the learning rate was tuned. nn/mup.h has the rules that carry it to this
  // one.
  std::optional<int64_t> base_width, base_layers;
  // Where an encoder-decoder's encoder differs from its decoder.
  std::optional<int64_t> encoder_context;
  std::optional<Positions> encoder_positions;
  // If set, that encoder reads a spectrogram of so many bins, with two frames for each position.
  int64_t mel_bins = 0;
  OwnKeys keys;  // those that the block declares
  bool induction_init = false;
  std::optional<double> layer_scale;  // the starting value of a trained scale on each branch
  AttentionGate attention_gate = AttentionGate::kNone;
  double attention_cap = 0, logit_cap = 0;  // soft caps; 0 for none
  double rope_fraction = 1;                 // the share of each head's columns that RoPE turns
  bool relative_bias = false;               // T5's bias on the scores, beside other positions
  bool parallel_residual = false;           // all the sub-layers of a block read the block's input
  bool first_norm = true;  // whether a stack's first sub-layer normalises its input

  // What the first stack reads. A decoder that follows an encoder always reads tokens.
  InputKind input() const { return mel_bins > 0 ? InputKind::kAudio : InputKind::kText; }
  bool reads_text() const { return input() == InputKind::kText; }
  bool predicts_tokens() const { return labels.empty() && pooling == Pooling::kNone; }
  bool is_embedder() const { return labels.empty() && pooling != Pooling::kNone; }
  // An encoder's classifier has one more layer before its last.
  bool has_pooler() const {
    return family == Family::kEncoder && !labels.empty() && pooling != Pooling::kNone;
  }
  // In its place may stand the matrix, activation and norm that begin a head of tokens. A tagger
  // then has those too.
  bool transforms_before_labels() const {
    return family == Family::kEncoder && !labels.empty() && pooler == PoolerActivation::kTransform;
  }
  RopeOptions rope_options(int64_t layer) const;
  Heads head_layout() const;
  int64_t inner_width() const;    // of the FFN
  int64_t source_layers() const;  // of an encoder-decoder's encoder; otherwise 0
  int64_t source_context() const { return encoder_context.value_or(context); }
  float score_scale() const;  // what attention multiplies q.k by
  int64_t sublayers_per_source(int64_t in_stack) const {
    return residual_block_size.value_or((in_stack + 7) / 8);
  }
  int64_t experts_per_token() const { return active_experts.value_or(experts > 1 ? 2 : 1); }
  // How many vectors of `width` each token's stream holds, side by side.
  int64_t stream_count() const;
  // Whether any sub-layer replaces the stream with its norm, as under Post-Norm.
  bool normalises_stream() const;
  bool has_final_norm() const;
  // HybridNorm normalises queries and keys even if qk_norm does not ask for it.
  bool normalises_queries() const {
    return qk_norm != QueryKeyNorm::kNone || norm_placement == NormPlacement::kHybrid;
  }
  bool has_head_transform() const { return head_transform.value_or(family == Family::kEncoder); }
  Activation head_activation() const;  // of that transform
  bool has_head_bias() const { return head_bias.value_or(has_head_transform() && bias); }

  // Throws a ConfigError if the fields make no sense together.
  void validate() const;
};

// Invalid settings. With their keys, the config reader can name the file and line that set them.
class ConfigError : public InputError {
 public:
  ConfigError(std::vector<std::string> keys, const std::string& message)
      : InputError(message), keys_(std::move(keys)) {}

  const std::vector<std::string>& keys() const { return keys_; }

 private:
  std::vector<std::string> keys_;
};

}  // namespace tapeformer
