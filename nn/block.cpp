#include "nn/block.h"

#include <algorithm>
#include <cmath>

#include "autograd/tape.h"
#include "core/check.h"
#include "nn/connections.h"
#include "nn/mup.h"

namespace tapeformer {

namespace {

SublayerFunction make_attention(const Module& parent, const ModelConfig& config,
                                const BlockOptions& options, const SublayerMaker& replacement) {
  if (replacement) return replacement(parent, "attention");
  return Attention(parent, "attention", config, options);
}

SublayerFunction make_ffn(const Module& parent, const ModelConfig& config,
                          const BlockOptions& options, const SublayerMaker& replacement) {
  if (replacement) return replacement(parent, "ffn");
  if (config.experts > 1) return Experts(parent, "ffn", config, options);
  return FeedForward(parent, "ffn", config, options);
}

// Three placements begin with sub-layers of another.
NormPlacement placement_of(const ModelConfig& config, const BlockOptions& block, int64_t place) {
  using enum NormPlacement;
  if (!config.first_norm && block.layer == 0 && place == 0)
    return config.norm_placement == kSandwich ? kOutput : kNone;
  switch (config.norm_placement) {
    case kMix:  // the first quarter of the blocks are Post-Norm
      return block.layer < std::max<int64_t>(1, block.layers / 4) ? kPost : kPre;
    case kHybrid:  // attention normalises its own queries, keys and values
      return place == 0 ? kNone : kHybrid;
    case kKeel:
      return block.layer == 0 && place == 0 ? kPre : kKeel;
    default:
      return config.norm_placement;
  }
}

float stream_weight(const ModelConfig& config, const BlockOptions& block) {
  if (config.residual == ResidualKind::kNone) return 0;
  if (config.norm_placement == NormPlacement::kKeel && block.layer > 0)
    return static_cast<float>(block.layers * block.sublayers());
  return config.norm_placement == NormPlacement::kDeepNorm ? block.stream_scale : 1;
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

Stream Stream::plus(const Var& branch, float scale) {
  value();
  if (scale == 0) return Stream(branch);
  Stream result = *this;
  result.scale_ = scale;
  result.pending_ = branch;
  return result;
}

Var Stream::sum() const { return pending_ ? (scale_ == 1 ? x_ : scale_ * x_) + pending_ : x_; }

const Var& Stream::value() {
  x_ = sum();
  pending_ = {};
  return x_;
}

void Stream::hook(const Module& at, Site::Role role, const Pass& pass) {
  if (!pass.is_hooked(at, role)) return;
  if (const Var replacement = pass.replacement(at, role, sum())) {
    x_ = replacement;
    pending_ = {};
  }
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
      placement_(placement_of(config, block, place)),
      alpha_(stream_weight(config, block)),
      input_scale_(1 / std::sqrt(static_cast<float>(block.layer + 1))),
      update_scale_(1 / depth_ratio(config)),
      connection_(make_connection(*this, config, block.layer * block.sublayers() + place,
                                  block.layers * block.sublayers())),
      dropout_(*this, "dropout", config.dropout) {
  using enum NormPlacement;
  if (placement_ != kOutput && placement_ != kNone) norm_.emplace(*this, "norm", config);
  if (placement_ == kSandwich || placement_ == kOutput || placement_ == kKeel)
    output_norm_.emplace(*this, "output_norm", config);
  if (config.layer_scale) {
    layer_scale_ = declare("layer_scale", {config.width}, ParameterGroup::kVector,
                           Init{Init::kConstant, static_cast<float>(*config.layer_scale)});
    add_cost({.saved_operands = static_cast<double>(config.width)});
  }
}

// Under hyper-connections or Attention Residuals, the sub-layer reads a mix of the stream and
// writes its update back.
Stream Residual::operator()(Stream x, const Branch& branch, const Pass& pass) const {
  if (!connection_) return apply(std::move(x), branch, pass);
  const Connection::Reading reading = connection_->read(std::move(x));
  return reading.write(apply(Stream(reading.input), branch, pass).pending_);
}

Stream Residual::operator()(Stream x, Stream input, const Branch& branch, const Pass& pass) const {
  using enum NormPlacement;
  check(!connection_ && alpha_ == 1 && placement_ != kPost && placement_ != kDeepNorm &&
            placement_ != kHybrid && placement_ != kKeel,
        "{}: a parallel sub-layer needs a stream that is a plain sum", name());
  return apply(std::move(x), branch, pass, &input);
}

Stream Residual::apply(Stream x, const Branch& f, const Pass& pass, Stream* input) const {
  Stream& in = input != nullptr ? *input : x;
  const DType operands = Precision::operands();
  const auto drop = [&](const Var& update) {
    x.hook(*this, Site::kResidual, pass);
    Var scaled = update_scale_ == 1 ? update : update * update_scale_;
    if (layer_scale_) scaled = scaled * layer_scale_;
    return pass.hook(*this, Site::kUpdate, dropout_(scaled, pass.dropout_keys));
  };
  switch (placement_) {
    case NormPlacement::kPre:  // x + F(N(x))
      return x.plus(drop(f(in.normalised(*norm_, operands))), alpha_);
    case NormPlacement::kPost:      // N(x + F(x))
    case NormPlacement::kDeepNorm:  // N(alpha x + F(x))
      return x.plus(drop(f(x.value())), alpha_).normalised(*norm_);
    case NormPlacement::kSandwich:  // x + N(F(N(x)))
      return x.plus(drop((*output_norm_)(f(in.normalised(*norm_, operands)))), alpha_);
    case NormPlacement::kOutput:  // x + N(F(x))
      return x.plus(drop((*output_norm_)(f(in.value()))), alpha_);
    case NormPlacement::kNone:  // x + F(x)
      return x.plus(drop(f(in.value())), alpha_);
    case NormPlacement::kScaled:  // x + F(N(x) / sqrt(l))
      return x.plus(drop(f(in.normalised(*norm_, operands) * input_scale_)), alpha_);
    case NormPlacement::kHybrid:  // N(x) + F(N(x))
      x = x.normalised(*norm_);
      return x.plus(drop(f(x.value())), alpha_);
    case NormPlacement::kKeel:  // N(alpha x + F(N(x)))
      return x.plus(drop(f(x.normalised(*norm_, operands))), alpha_).normalised(*output_norm_);
    case NormPlacement::kMix:  // each of its sub-layers is Pre-Norm or Post-Norm
      break;
  }
  fail("there is no such norm placement");
}

Block::Block(const Module& parent, std::string_view name, const ModelConfig& config,
             const BlockOptions& options, const Replacements& replacements)
    : Module(parent, name),
      attention_{{*this, "attention", config, options},
                 make_attention(*this, config, options, replacements.attention)},
      parallel_(config.parallel_residual) {
  if (options.ffn || replacements.ffn) {
    ffn_ = {{*this, "ffn", config, options, options.cross_attention ? 2 : 1},
            make_ffn(*this, config, options, replacements.ffn)};
  }
  if (options.cross_attention) {
    cross_attention_ = {{*this, "cross_attention", config, options, 1},
                        Attention(*this, "cross_attention", config, options, Attention::kMemory)};
  }
}

Stream Block::operator()(Stream x, const Pass& pass) const {
  std::optional<Stream> input;  // what all the sub-layers of a parallel block read
  if (parallel_) input.emplace(x.value());
  const auto through = [&](const Sublayer& sublayer) {
    const auto branch = [&](const Var& h) { return sublayer.layer(h, pass); };
    x = input ? sublayer.wrap(std::move(x), *input, branch, pass)
              : sublayer.wrap(std::move(x), branch, pass);
  };
  through(attention_);
  if (cross_attention_) through(*cross_attention_);
  if (pass.first_only) {
    x = Stream(slice(x.value(), 1, 0, 1));
    if (input) input.emplace(slice(input->value(), 1, 0, 1));
  }
  if (ffn_) through(*ffn_);
  return x;
}

}  // namespace tapeformer
