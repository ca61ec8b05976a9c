#include "nn/block.h"

#include "autograd/tape.h"
#include "nn/connections.h"
#include "nn/experts.h"

namespace tapeformer {

namespace {

std::function<Var(const Var&, const Pass&)> make_ffn(const Module& parent,
                                                     const ModelConfig& config,
                                                     const BlockOptions& options) {
  if (config.experts > 1) return Experts(parent, "ffn", config, options);
  return [ffn = FeedForward(parent, "ffn", config, options)](const Var& x, const Pass&) {
    return ffn(x);
  };
}

}  // namespace

Stream::Stream(std::vector<Var> parts)
    : earlier_(std::move(parts)), x_(earlier_.at(earlier_.size() - 1)) {
  earlier_.pop_back();
}

std::vector<Var> Stream::parts() {
  std::vector<Var> all = earlier_;
  all.push_back(value());
  return all;
}

void Stream::add(const Var& branch, float scale) {
  value();
  scale_ = scale;
  pending_ = branch;
}

const Var& Stream::value() {
  if (pending_) x_ = (scale_ == 1 ? x_ : scale_ * x_) + std::exchange(pending_, {});
  return x_;
}

Var Stream::normalised(const LayerNorm& norm, DType dtype) {
  if (!pending_) return norm(x_, dtype);
  const SumAndNorm result = norm(x_, scale_, std::exchange(pending_, {}), dtype);
  x_ = result.sum;
  return result.normalised;
}

Residual::Residual(const Module& parent, std::string_view name, const ModelConfig& config,
                   const BlockOptions& block, int64_t place)
    : Module(parent, name),
      placement_(config.norm_placement),
      kind_(config.residual),
      alpha_(block.stream_scale),
      connection_(make_connection(*this, config, block.layer * block.sublayers() + place,
                                  block.layers * block.sublayers())),
      dropout_(*this, "dropout", config.dropout) {
  if (placement_ != NormPlacement::kOutput) norm_.emplace(*this, "norm", config);
  if (placement_ == NormPlacement::kSandwich || placement_ == NormPlacement::kOutput) {
    output_norm_.emplace(*this, "output_norm", config);
  }
}

Stream Residual::operator()(Stream x, const Branch& branch, const Pass& pass) const {
  // A norm's result is f32 where it becomes the stream, and a matrix operand where it does not.
  const DType dtype = placement_ == NormPlacement::kPre || placement_ == NormPlacement::kSandwich
                          ? Precision::operands()
                          : DType::kF32;
  const auto norm = [&](Stream& stream) { return stream.normalised(*norm_, dtype); };
  const auto add = [&](Stream& stream, const Var& result, float scale = 1) -> Stream& {
    const Var update = dropout_(result, pass.dropout_keys);
    if (Recorder::is_active()) Recorder::notify({"branch", {stream.value(), update}, name()}, {});
    if (kind_ == ResidualKind::kNone) return stream = Stream(update);
    stream.add(update, scale);
    return stream;
  };

  // With a richer stream, x is what the sub-layer reads of it. The branch goes back by `write`.
  const Connection::Reading reading = connection_ ? connection_->read(x) : Connection::Reading();
  if (connection_) x = Stream(reading.input);

  switch (placement_) {
    case NormPlacement::kPre:  // x + F(N(x))
      add(x, branch(norm(x)));
      break;
    case NormPlacement::kPost:  // N(x + F(x))
      x = Stream(norm(add(x, branch(x.value()))));
      break;
    case NormPlacement::kDeepNorm:  // N(alpha x + F(x))
      x = Stream(norm(add(x, branch(x.value()), alpha_)));
      break;
    case NormPlacement::kSandwich:  // x + N(F(N(x)))
      add(x, (*output_norm_)(branch(norm(x))));
      break;
    case NormPlacement::kOutput:  // x + N(F(x))
      add(x, (*output_norm_)(branch(x.value())));
      break;
  }
  // The two terms are shown as they are: adding them here would undo the fusion and change bits.
  if (Recorder::is_active()) Recorder::notify({"stream", {x.x_, x.pending_}, name()}, {});
  return connection_ ? reading.write(x.pending_) : x;
}

Block::Block(const Module& parent, std::string_view name, const ModelConfig& config,
             const BlockOptions& options)
    : Module(parent, name),
      attention_{{*this, "attention", config, options}, {*this, "attention", config, options}},
      ffn_{{*this, "ffn", config, options, options.sublayers() - 1},
           make_ffn(*this, config, options)} {
  if (options.cross_attention) {
    cross_attention_ = {{*this, "cross_attention", config, options, 1},
                        {*this, "cross_attention", config, options, Attention::kMemory}};
  }
}

Stream Block::operator()(Stream x, const Pass& pass) const {
  const auto through = [&](const auto& sublayer) {
    const auto branch = [&](const Var& h) { return sublayer.layer(h, pass); };
    x = sublayer.wrap(std::move(x), branch, pass);
  };
  through(attention_);
  if (cross_attention_) through(*cross_attention_);
  through(ffn_);
  return x;
}

}  // namespace tapeformer
