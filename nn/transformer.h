#pragma once

#include <memory>
#include <optional>

#include "nn/config.h"
#include "nn/sublayers.h"

namespace tapeformer {

// A batch of token sequences, padded at their ends. All i32; only `ids` is required.
struct Sequences {
  Tensor ids;             // [batch, length]
  Tensor lengths;         // [batch]: the tokens that are not padding
  Tensor prefix_lengths;  // [batch]: the leading tokens that see each other, in a prefix model
  Tensor positions;       // [batch, length], for a position table; 0, 1, 2, ... if absent
  Tensor span_positions;  // [batch, length], for GLM's second table; 0 if absent
  Tensor types;           // [batch, length]; 0 if absent
};

struct ModelInput {
  Sequences tokens;            // what the logits are for
  Sequences source;            // what an encoder-decoder's encoder reads
  Tensor dropout_keys;         // i32 [batch, 2]; without them there is no dropout
  bool recompute = false;      // keep only each block's input, and run it again in backward
  Balance* balance = nullptr;  // for training a mixture of experts; it must last until backward
  // Called during backward, after each block: the gradients from `offset` on are complete.
  std::function<void(int64_t offset)> gradients_ready;
};

class Stack;

// Every family of model: an embedding, one stack of blocks or two, and a head.
class Transformer {
 public:
  // Declares the parameters. Call parameters().initialize(seed), or load weights, before use.
  explicit Transformer(const ModelConfig& config);
  ~Transformer();
  Transformer(const Transformer&) = delete;
  Transformer& operator=(const Transformer&) = delete;

  const ModelConfig& config() const { return config_; }
  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }

  // f32 [batch, length, vocabulary]. With a cache, `input.tokens` are those that follow the cached
  // ones, and `input.source` is read on the first call only.
  Var operator()(const ModelInput& input, KvCache* cache = nullptr) const {
    return head(hidden(input, cache));
  }
  // The two halves of that, for callers that need the logits of some positions only.
  Var hidden(const ModelInput& input, KvCache* cache = nullptr) const;
  Var head(const Var& hidden) const;

  // The output of the stack that reads text first: the encoder, if there is one.
  Var encode(const Sequences& text) const;
  // The stack that feeds the head.
  const Stack& last_stack() const { return *stack_; }

 private:
  Var embed(const Sequences& sequences) const;

  ModelConfig config_;
  Parameters parameters_;
  Embedding embedding_;
  std::unique_ptr<Stack> encoder_, stack_;
  std::optional<Linear> head_transform_;
  std::optional<LayerNorm> head_norm_;
  Parameter head_weight_, head_bias_;
};

}  // namespace tapeformer
