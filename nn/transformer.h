#pragma once

#include <atomic>
#include <functional>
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
  Tensor features;  // in place of ids, for an encoder of speech: f32 [batch, frames, mel bins]
  // [batch]: the padding at the start of each row, which lets prompts of different lengths share a
  // cache. Give it with every call. The lengths above then count it too.
  Tensor left_padding;
};

struct ModelInput {
  Sequences tokens;        // the sequences that get logits
  Sequences source;        // what an encoder-decoder's encoder reads
  Tensor dropout_keys;     // i32 [batch, 2]: random seeds. Without them there is no dropout
  bool recompute = false;  // activation checkpointing: backward runs each block again
  AuxiliaryLosses* auxiliary = nullptr;  // in training. It must last until backward
  // Called during backward, after each block: the gradients from `offset` on are complete.
  std::function<void(int64_t offset)> gradients_ready;
  const Hooks* hooks = nullptr;
  Tensor memory;  // what `encode` gave for the source. If set, the encoder does not run
};

// The first layer of a model, from a batch to f32 [batch, positions, width]: the token embedding,
// or what takes its place for another kind of input, such as speech.
using InputLayer = std::function<Var(const Sequences& batch, const Pass& pass)>;

// The last layer of a model, from hidden states [..., width] to its f32 outputs.
using Head = std::function<Var(const Var& hidden)>;
using HeadMaker =
    std::function<Head(const Module& root, const ModelConfig& config, const Embedding& tokens)>;

// The usual head, which gives a logit for each token of the vocabulary.
Head vocabulary_head(const Module& root, const ModelConfig& config, const Embedding& tokens);

// That, or the head that the config's labels and pooling ask for.
Head standard_head(const Module& root, const ModelConfig& config, const Embedding& tokens);

class Stack;
struct DecodingRules;

// Every family of model: an input layer, one stack of blocks or two, and a head.
class Transformer {
 public:
  // Declares the parameters. Call parameters().initialize(seed), or load weights, before use.
  explicit Transformer(const ModelConfig& config, const HeadMaker& make_head = standard_head,
                       const Adapters& adapters = {});
  ~Transformer();
  Transformer(const Transformer&) = delete;
  Transformer& operator=(const Transformer&) = delete;

  const ModelConfig& config() const { return config_; }
  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }
  const Cost& cost() const { return root_.cost(); }

  // The logits, f32 [batch, length, vocabulary]. With a cache, `input.tokens` are those that follow
  // the cached ones, and `input.source` is read on the first call only. A config with labels gives
  // a logit for each of those, and one with pooling has no axis of length.
  Var operator()(const ModelInput& input, KvCache* cache = nullptr) const;
  // The two halves of that, for callers that need the logits of some positions only. The hidden
  // states are f32 [batch, length, width].
  Var hidden(const ModelInput& input, KvCache* cache = nullptr) const;
  Var head(const Var& hidden, const Hooks* hooks = nullptr) const;

  // Whether its block supports a cache. The first call checks on a few tokens that the cache gives
  // what a full pass does, and throws an InputError if not.
  bool can_use_cache() const;
  // Whether, with a cache, Sequences::left_padding changes no row's results. Checked likewise.
  bool can_pad_left() const;

  // The hidden states of the first stack: the encoder, if there is one.
  Var encode(const Sequences& text) const;
  // The stack that feeds the head, and all the stacks in the order that they run.
  const Stack& last_stack() const { return *stack_; }
  std::vector<const Stack*> stacks() const;

  // What a published model asks of all generation from it, if anything; see nn/generation.h.
  std::shared_ptr<const DecodingRules> decoding_rules;

 private:
  Var hidden(const ModelInput& input, KvCache* cache, bool first_only) const;
  Var encode(const Sequences& source, const Pass& pass) const;

  ModelConfig config_;
  Parameters parameters_;
  Module root_;
  Embedding embedding_;
  InputLayer input_;        // of the first stack
  InputLayer token_input_;  // of the last stack, which may be the same one
  std::unique_ptr<Stack> encoder_, stack_;
  Dropout head_dropout_;  // before labels only, as in BERT
  Head head_;
  mutable std::atomic<bool> cache_checked_ = false;
  mutable std::atomic<std::optional<bool>> pads_left_;
};

}  // namespace tapeformer
