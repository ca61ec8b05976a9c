#pragma once

#include "nn/block.h"
#include "nn/transformer.h"

namespace tapeformer {

float embedding_deviation(const ModelConfig& config);

// Positions, blocks and a final norm: an encoder or a decoder, from embedded tokens onwards.
class Stack : public Module {
 public:
  enum Role { kEncoder, kDecoder };

  // One block, of whatever kind.
  struct Layer {
    Module module;  // its name and its place in the flat buffers
    Cost cost;
    std::vector<Parameter> parameters;
    BlockFunction run;
  };

  Stack(const Module& parent, const Parameters& parameters, const ModelConfig& config, Role role);

  const std::vector<Layer>& layers() const { return layers_; }
  const BlockTraits& block_traits() const { return block_traits_; }

  // `pass` brings what comes from outside the stack: the memory, the dropout keys and the cache.
  Var operator()(const Var& embedded, const Sequences& sequences, Pass pass) const;

  // Its three stages, which the lab also runs apart.
  Var add_positions(Var x, const Sequences& sequences, const Pass& pass) const;
  Stream run_blocks(const Var& x, const Sequences& sequences, Pass pass) const;
  Var finish(Stream x) const;

 private:
  const ModelConfig config_;
  Role role_;
  std::optional<Embedding> positions_, span_positions_, types_, relative_bias_;
  mutable Tensor sinusoids_;  // built on first use, so that counting a model allocates nothing
  std::optional<LayerNorm> embedding_norm_;
  Dropout dropout_;
  BlockTraits block_traits_;
  std::vector<Layer> layers_;
  std::shared_ptr<const Connection> exit_;
  std::optional<LayerNorm> final_norm_;
};

// For its scope, `stack` runs only these of its blocks on this thread, and in this order. A block
// keeps its name, and all else that it took from its number.
class BlockOrder {
 public:
  BlockOrder(const Stack& stack, std::vector<int64_t> blocks);
  ~BlockOrder();
  BlockOrder(const BlockOrder&) = delete;
  BlockOrder& operator=(const BlockOrder&) = delete;

  // The order in force. Outside any such scope, it is 0, 1, 2, ...
  static std::vector<int64_t> of(const Stack& stack);

 private:
  const Stack& stack_;
  std::vector<int64_t> blocks_;
  const BlockOrder* outer_;
};

// DeepNorm's (alpha, beta), from Wang et al. 2022.
std::pair<double, double> deepnorm_constants(const ModelConfig& config, Stack::Role role);

}  // namespace tapeformer
