#pragma once

// Attention and the feed-forward network (FFN). Both map [batch, length, width] to the same shape.

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "nn/hooks.h"
#include "nn/kv_cache.h"
#include "nn/layers.h"

namespace tapeformer {

// Where a block stands in its stack, and what follows from that.
struct BlockOptions {
  int64_t layer = 0, layers = 1;
  bool cross_attention = false;
  float stream_scale = 1;  // DeepNorm's alpha
  float branch_gain = 1;   // DeepNorm's beta, which scales the initial V, output and FFN weights
  float output_gain = 1;   // further scales the initial weights of each sub-layer's last matrix
  bool causal = true;      // whether the stack masks later tokens; used to count attention's cost

  bool ffn = true;
  int64_t sublayers() const { return 1 + (cross_attention ? 1 : 0) + (ffn ? 1 : 0); }
};

// Weighs and adds up the losses that layers add during a training step's forward pass, so that
// cutting the step into micro-batches changes no gradient.
struct AuxiliaryLosses {
  float row_weight = 0;  // each sequence's share of the step: 1 / the number of its sequences
  // Weighted sums by name: "balance_loss" from experts, and "auxiliary_loss" from add_loss.
  std::map<std::string, double> totals;
};

// What the blocks of a stack share during one forward pass.
struct Pass {
  AttentionMask mask;
  // i32 [batch, length]: each token's place in its own sequence, in a batch that is padded on the
  // left. Otherwise it is absent, and token i is at mask.first_query + i.
  Tensor positions;
  Tensor ids;  // i32 [batch, length]: the tokens that the stack reads now. 0 for audio
  Var relative_bias;
  Var memory;  // the encoder's output, for cross-attention
  Tensor memory_lengths;
  Tensor dropout_keys;                           // absent outside training
  KvCache* cache = nullptr;                      // only while generating
  AuxiliaryLosses* auxiliary = nullptr;          // only in training
  bool recompute = false;                        // as in ModelInput
  std::function<void(int64_t)> gradients_ready;  // likewise

  const Hooks* hooks = nullptr;
  std::string_view stack, block;  // the names of those that are running
  int64_t layer = -1;
  bool replaying = false;   // the block is being recomputed during backward
  bool first_only = false;  // only position 0 of the output is read; see BlockTraits

  // Adds a loss that is a sum over the pass's sequences, and counts it in `auxiliary` under `name`.
  // Outside training it does nothing. For a mean over the pass, call add_loss of autograd/ops.h.
  void add_summed_loss(const std::string& name, const Var& loss) const;

  // A hook point: x, or what the hooks at this site of the module `at` replace it with.
  Var hook(const Module& at, Site::Role role, const Var& x) const;
  // Whether any hook is set there, for a value that takes work to make.
  bool is_hooked(const Module& at, Site::Role role) const;
  // Like `hook`, but gives an undefined Var if x was not replaced.
  Var replacement(const Module& at, Site::Role role, const Var& x) const;

 private:
  Site site(const Module& at, Site::Role role) const;
};

// Multi-head self-attention, or cross-attention to the encoder's output. The pass's mask decides
// whether it is causal.
class Attention : public Module {
 public:
  enum Source { kSelf, kMemory };

  Attention(const Module& parent, std::string_view name, const ModelConfig& config,
            const BlockOptions& block = {}, Source source = kSelf);

  // In self-attention, `added_values`, [batch, length, kv_heads * head_size], join the values.
  Var operator()(const Var& x, const Pass& pass, const Var& added_values = {}) const;

 private:
  Var attend_to_self(const Var& x, const Pass& pass, const Var& added_values) const;
  Var with_normalised_values(const Var& qkv) const;
  Var attend_to_memory(const Var& x, const Pass& pass) const;
  Var attend(const Var& queries, const Var& keys_values, const AttentionOptions& options,
             const Var& relative_bias, const Pass& pass) const;

  Heads heads_;
  float scale_, cap_;
  int64_t window_;
  std::optional<RopeOptions> rope_;
  NormOptions norm_options_;
  Linear input_;  // Q, K and V; across, only Q
  std::optional<Linear> memory_keys_values_;
  Parameter query_gain_, key_gain_, value_gain_;
  std::optional<Linear> gate_;
  Linear output_;
};

class FeedForward : public Module {
 public:
  FeedForward(const Module& parent, std::string_view name, const ModelConfig& config,
              const BlockOptions& block = {});

  // Without a pass, it has no hook points.
  Var operator()(const Var& x) const { return (*this)(x, {}); }
  Var operator()(const Var& x, const Pass& pass) const;

 private:
  Activation activation_;
  Linear up_, down_;
};

}  // namespace tapeformer
