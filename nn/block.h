#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "nn/sublayers.h"

namespace tapeformer {

class Connection;

// The residual stream, f32 [batch, length, width]. Adding a branch is put off until the sum is
// read, so that a norm which reads it can add and normalise in one pass.
class Stream {
 public:
  explicit Stream(Var x) : x_(std::move(x)) {}
  // Attention Residuals keep earlier parts of the stream apart. The last part is `value()`.
  explicit Stream(std::vector<Var> parts);
  std::vector<Var> parts();

  const Var& value();
  Var normalised(const LayerNorm& norm, DType dtype);

  // Makes the stream scale * itself + branch.
  void add(const Var& branch, float scale = 1);

 private:
  friend class Residual;

  std::vector<Var> earlier_;
  Var x_;
  float scale_ = 1;
  Var pending_;  // the stream is scale_ * x_ + pending_
};

// Wraps a sub-layer in its norms, its dropout and its residual connection. This is the one place
// where the norm placements differ.
class Residual : public Module {
 public:
  using Branch = std::function<Var(const Var&)>;

  // `place` counts the sub-layers of the block.
  Residual(const Module& parent, std::string_view name, const ModelConfig& config,
           const BlockOptions& block = {}, int64_t place = 0);

  Stream operator()(Stream x, const Branch& branch, const Pass& pass) const;

 private:
  NormPlacement placement_;
  ResidualKind kind_;
  float alpha_;
  std::shared_ptr<const Connection> connection_;  // absent for the plain stream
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
  Sublayer<std::function<Var(const Var&, const Pass&)>> ffn_;  // dense, or experts
};

}  // namespace tapeformer
