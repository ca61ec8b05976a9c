#pragma once

#include <functional>
#include <optional>

#include "nn/sublayers.h"

namespace tapeformer {

// The residual stream, f32 [batch, length, width]. Adding a branch is put off until the sum is
// read, so that a norm which reads it can add and normalise in one pass.
class Stream {
 public:
  explicit Stream(Var x) : x_(std::move(x)) {}

  const Var& value();
  Var normalised(const LayerNorm& norm, DType dtype);

  // Makes the stream scale * itself + branch.
  void add(const Var& branch, float scale = 1);

 private:
  friend class Residual;

  Var x_;
  float scale_ = 1;
  Var pending_;  // the stream is scale_ * x_ + pending_
};

// Wraps a sub-layer in its norms, its dropout and its residual connection. This is the one place
// where the norm placements differ.
class Residual : public Module {
 public:
  using Branch = std::function<Var(const Var&)>;

  Residual(const Module& parent, std::string_view name, const ModelConfig& config,
           const BlockOptions& block = {});

  Stream operator()(Stream x, const Branch& branch, const Pass& pass) const;

 private:
  NormPlacement placement_;
  ResidualKind kind_;
  float alpha_;
  std::optional<LayerNorm> norm_, output_norm_;
  Dropout dropout_;
};

// Attention, cross-attention if there is an encoder to read, and the FFN.
class Block : public Module {
 public:
  Block(const Module& parent, std::string_view name, const ModelConfig& config,
        const BlockOptions& options = {});

  Stream operator()(Stream x, const Pass& pass) const;

 private:
  template <typename Layer>
  struct Sublayer {
    Residual wrap;
    Layer layer;
  };

  Sublayer<Attention> attention_;
  std::optional<Sublayer<Attention>> cross_attention_;
  Sublayer<FeedForward> ffn_;
};

}  // namespace tapeformer
