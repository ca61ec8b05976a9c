#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "nn/experts.h"
#include "nn/sublayers.h"
#include "nn/token_mixing.h"

namespace tapeformer {

class Connection;

// The residual stream, f32 [batch, length, width]. An addition to it is carried out only when the
// sum is read, so that a norm which reads it can add and normalise in one fused kernel.
class Stream {
 public:
  explicit Stream(Var x) : x_(std::move(x)) {}
  // A stream whose last part is `value()`. The earlier parts, of any shape, ride along from block
  // to block. Attention Residuals keep their sources there.
  explicit Stream(std::vector<Var> parts);
  std::vector<Var> parts();

  const Var& value();
  const Shape& shape() const { return x_.shape(); }
  // The norm of the stream: as a sub-layer's input in `dtype`, or as a new stream.
  Var normalised(const LayerNorm& norm, DType dtype);
  Stream normalised(const LayerNorm& norm) { return Stream(normalised(norm, DType::kF32)); }

  // scale * this + branch, as a new stream.
  Stream plus(const Var& branch, float scale = 1);

  // A hook point on the stream. Hooks that only read get a sum of their own, so the fusion stays.
  void hook(const Module& at, Site::Role role, const Pass& pass);

 private:
  friend class Residual;

  Var sum() const;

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

  // `place` is the sub-layer's index within its block.
  Residual(const Module& parent, std::string_view name, const ModelConfig& config,
           const BlockOptions& block = {}, int64_t place = 0);

  Stream operator()(Stream x, const Branch& branch, const Pass& pass) const;
  // As under model.parallel_residual: the sub-layer reads `input`, and its update is added to x.
  // It needs a stream that is a plain sum.
  Stream operator()(Stream x, Stream input, const Branch& branch, const Pass& pass) const;

 private:
  Stream apply(Stream x, const Branch& f, const Pass& pass, Stream* input = nullptr) const;

  NormPlacement placement_;  // of this sub-layer, where the model's differs from one to the next
  float alpha_;  // x's weight in the sum: 1, DeepNorm's or Keel's alpha, or 0 with no residual
  float input_scale_;   // for LayerNorm Scaling: 1 / sqrt(the block's number)
  float update_scale_;  // F's weight in it: 1, unless model.base_layers is set
  std::shared_ptr<const Connection> connection_;  // absent for the plain stream
  std::optional<LayerNorm> norm_, output_norm_;
  Parameter layer_scale_;
  Dropout dropout_;
};

// A sub-layer, from [batch, length, width] to the same shape, and what declares one.
using SublayerFunction = std::function<Var(const Var& x, const Pass& pass)>;
using SublayerMaker = std::function<SublayerFunction(const Module& parent, std::string_view name)>;

// What a Block uses in place of its own self-attention or FFN. Either may be left empty.
struct Replacements {
  SublayerMaker attention, ffn;
};

// The standard block: attention, cross-attention if there is an encoder to read, and the FFN.
class Block : public Module {
 public:
  Block(const Module& parent, std::string_view name, const ModelConfig& config,
        const BlockOptions& options = {}, const Replacements& replacements = {});

  Stream operator()(Stream x, const Pass& pass) const;

 private:
  struct Sublayer {
    Residual wrap;
    SublayerFunction layer;
  };

  Sublayer attention_;
  std::optional<Sublayer> cross_attention_, ffn_;
  bool parallel_;
};

// Any block, once it has declared its parameters, and what makes one for a layer of a stack.
using BlockFunction = std::function<Stream(Stream x, const Pass& pass)>;
using BlockMaker =
    std::function<BlockFunction(const Module& parent, std::string_view name,
                                const ModelConfig& config, const BlockOptions& options)>;

// What a block declares when it is registered. One that declares nothing still works everywhere.
struct BlockTraits {
  // Its own settings, such as {{"kv_rank", 32}}. They become keys under `model`, and the block
  // reads them with config.keys.get<int64_t>("kv_rank").
  std::vector<OwnKey> keys;
  // Tokens meet only through Attention and Cache, so generation may give it the new tokens alone.
  bool cache = false;
  // It obeys Pass::first_only: when that is set, it may return [batch, 1, width].
  bool first_only = false;
  // Change it when you change the code. A run or a sweep continues only with the same version.
  std::string version;
};

// Lets `model.block: name` stand for a block of your own, in this process. A checkpoint stores the
// name and the keys, and no code. Registering a name again replaces its block; "standard" is taken.
void register_block(const std::string& name, BlockMaker make, const BlockTraits& traits = {});

// The maker of a Module class. Its constructor takes a parent, a name, the ModelConfig and, if it
// likes, the BlockOptions. Its operator() takes a Var or a Stream, and the Pass, and returns the
// same kind.
template <typename Custom>
BlockFunction make_block(const Module& parent, std::string_view name, const ModelConfig& config,
                         const BlockOptions& options) {
  std::shared_ptr<Custom> block;
  if constexpr (requires { Custom(parent, name, config, options); }) {
    block = std::make_shared<Custom>(parent, name, config, options);
  } else {
    block = std::make_shared<Custom>(parent, name, config);
  }
  return [block](Stream x, const Pass& pass) {
    if constexpr (std::is_invocable_v<Custom&, Stream, const Pass&>) {
      return (*block)(std::move(x), pass);
    } else {
      return Stream((*block)(x.value(), pass));
    }
  };
}

// Registers such a class, as in register_block<Parallel>("parallel", {.cache = true}).
template <typename Custom>
void register_block(const std::string& name, const BlockTraits& traits = {}) {
  register_block(name, make_block<Custom>, traits);
}

}  // namespace tapeformer
