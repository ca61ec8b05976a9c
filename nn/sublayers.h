#pragma once

// The two kinds of branch in a block. Both map [batch, length, width] to the same shape.

#include <optional>

#include "nn/kv_cache.h"
#include "nn/layers.h"

namespace tapeformer {

// Where a block stands in its stack, and what follows from that.
struct BlockOptions {
  int64_t layer = 0, layers = 1;
  bool cross_attention = false;
  float stream_scale = 1;  // DeepNorm's alpha
  float branch_gain = 1;   // DeepNorm's beta, on the initial values of V, O and the FFN
  float output_gain = 1;   // a further factor on the two projections that write to the stream

  int64_t sublayers() const { return cross_attention ? 3 : 2; }
};

// Gathers the balance losses of a forward pass through mixtures of experts.
struct Balance {
  float weight = 0;                      // backward descends each sequence's loss, times this
  std::map<std::string, double> losses;  // by layer, summed over the sequences
};

// What the blocks of a stack share during one forward pass.
struct Pass {
  AttentionMask mask;
  Var relative_bias;
  Var memory;  // the encoder's output, for cross-attention
  Tensor memory_lengths;
  Tensor dropout_keys;  // absent outside training
  KvCache* cache = nullptr;
  Balance* balance = nullptr;
  bool recompute = false;                        // as in ModelInput
  std::function<void(int64_t)> gradients_ready;  // likewise
};

// Multi-head attention, on x itself or across to the encoder's output. Whether it is causal is up
// to the pass's mask.
class Attention : public Module {
 public:
  enum Source { kSelf, kMemory };

  Attention(const Module& parent, std::string_view name, const ModelConfig& config,
            const BlockOptions& block = {}, Source source = kSelf);

  Var operator()(const Var& x, const Pass& pass) const;

 private:
  Var attend_to_self(const Var& x, const Pass& pass) const;
  Var attend_to_memory(const Var& x, const Pass& pass) const;

  Heads heads_;
  float scale_;
  int64_t window_;
  std::optional<double> rope_base_;
  NormOptions norm_options_;
  Linear input_;  // Q, K and V; across, only Q
  std::optional<Linear> memory_keys_values_;
  Parameter query_gain_, key_gain_;
  Linear output_;
};

class FeedForward : public Module {
 public:
  FeedForward(const Module& parent, std::string_view name, const ModelConfig& config,
              const BlockOptions& block = {});

  Var operator()(const Var& x) const;

 private:
  Activation activation_;
  Linear up_, down_;
};

}  // namespace tapeformer
