#include "nn/connections.h"

#include <cmath>

#include "autograd/ops/mixing.h"

namespace tapeformer {
namespace {

// A vector of parameters, whose entry i starts at value(i).
Parameter declare_values(const Module& at, const std::string& name, int64_t size,
                         const std::function<double(int64_t)>& value) {
  std::vector<ParameterSpec::Part> entries;
  entries.reserve(size);
  for (int64_t i = 0; i < size; ++i)
    entries.push_back({1, {Init::kConstant, static_cast<float>(value(i))}});
  return at.declare(name, {size}, ParameterGroup::kVector, entries);
}

// The first sub-layer gets the embedding, and copies it into each stream.
Var widened(const Var& x, int64_t streams, int64_t width) {
  return x.shape()[-1] == width ? concat(std::vector<Var>(streams, x), -1) : x;
}

// Manifold-constrained hyper-connections (Xie et al. 2025). The stream is n copies X, side by side:
//
//   X <- H_res X + H_post' F(H_pre X)
//
// At the start the copies are equal, H_pre sums to 1 and H_post is all ones, which is Pre-Norm.
class HyperConnection : public Module, public Connection {
 public:
  HyperConnection(const Module& parent, const ModelConfig& config, int64_t index, bool writes)
      : Module(parent, "connection"),
        streams_(config.residual_streams),
        width_(config.width),
        epsilon_(static_cast<float>(config.norm_eps)) {
    const int64_t n = streams_;
    // Each sub-layer prefers another stream. Otherwise the copies would stay equal for ever.
    add_map("pre", n, [&](int64_t i) {
      const double weight = 0.5 / static_cast<double>(n) + (i == index % n ? 0.5 : 0);
      return std::log(weight / (1 - weight));
    });
    if (writes) {
      add_map("post", n, [](int64_t) { return 0; });
      add_map("res", n * n, [&](int64_t i) { return i / n == i % n ? 3 : 0; });
    }
    std::vector<ParameterSpec::Part> zeros;
    zeros.reserve(maps_.size());
    for (const Map& map : maps_) zeros.push_back({map.end - map.begin, Init()});
    phi_.emplace(*this, "",
                 declare("weight", {maps_.back().end, n * width_}, ParameterGroup::kMatrix, zeros),
                 Parameter());
    add_cost({.saved_operands = static_cast<double>(width_),
              .saved_floats = static_cast<double>(n * (width_ + 3 * n + 8))});
  }

  Reading read(Stream stream) const override {
    const Var x = widened(stream.value(), streams_, width_);
    const Var dynamic = phi_->of_normalised(x, epsilon_);
    const auto logits = [dynamic](const Map& map) {
      return map.scale * slice(dynamic, -1, map.begin, map.end) + map.bias;
    };

    const auto write = [this, x, logits](const Var& branch) {
      constexpr int64_t kSinkhornRounds = 20;
      const Var post = 2 * sigmoid(logits(maps_[1]));
      const Var res = sinkhorn(logits(maps_[2]), kSinkhornRounds);  // transposed, as mix wants it
      return Stream(mix({x, branch}, concat({res, post}, -1), width_));
    };
    return {mix({x}, sigmoid(logits(maps_[0])), width_), write};
  }

 private:
  // One of the three H, before its constraint: scale * (its columns of RMSNorm(X) phi) + bias.
  struct Map {
    int64_t begin, end;
    Parameter scale, bias;
  };

  void add_map(const std::string& name, int64_t size, const std::function<double(int64_t)>& bias) {
    const int64_t begin = maps_.empty() ? 0 : maps_.back().end;
    maps_.push_back(
        {begin, begin + size,
         declare(name + "_scale", {1}, ParameterGroup::kVector, Init{Init::kConstant, 0.01F}),
         declare_values(*this, name + "_bias", size, bias)});
  }

  int64_t streams_, width_;
  float epsilon_;
  std::vector<Map> maps_;
  std::optional<Linear> phi_;
};

// Hyper-Connections (Zhu et al. 2024), with no constraint. Of the n streams X, with ' to transpose:
//
//   X <- R' X + b' F(m' X)
//
// Each of m, R and b is a trained constant, plus scale * tanh(RMSNorm(X) W). At the start R is the
// identity, b is ones, m picks one stream and W is zero, which is Pre-Norm.
class PlainHyperConnection : public Module, public Connection {
 public:
  PlainHyperConnection(const Module& parent, const ModelConfig& config, int64_t index)
      : Module(parent, "connection"),
        streams_(config.residual_streams),
        width_(config.width),
        epsilon_(static_cast<float>(config.norm_eps)),
        // Each stream gives its own entry of m, its row of R, and its entry of b.
        w_(*this, "", declare("weight", {streams_ + 2, width_}, ParameterGroup::kMatrix, Init()),
           Parameter()) {
    const int64_t n = streams_;
    const Init small{Init::kConstant, 0.01F};
    mix_scale_ = declare("mix_scale", {1}, ParameterGroup::kVector, small);
    post_scale_ = declare("post_scale", {1}, ParameterGroup::kVector, small);
    m_ = declare_values(*this, "pre_bias", n, [&](int64_t i) { return i == index % n ? 1 : 0; });
    r_ =
        declare_values(*this, "res_bias", n * n, [&](int64_t i) { return i / n == i % n ? 1 : 0; });
    b_ = declare_values(*this, "post_bias", n, [](int64_t) { return 1; });
    add_cost({.saved_operands = static_cast<double>(width_),
              .saved_floats = static_cast<double>(n * (width_ + 3 * n + 8))});
  }

  Reading read(Stream stream) const override {
    const Var x = widened(stream.value(), streams_, width_);
    const Shape by_stream = {x.shape()[0], x.shape()[1], streams_, width_};
    const Var dynamic = tanh(w_.of_normalised(reshape(x, by_stream), epsilon_));
    const auto part = [dynamic, tokens = x.shape(), n = streams_](int64_t begin, int64_t end) {
      return reshape(slice(dynamic, -1, begin, end), tokens.with(2, n * (end - begin)));
    };
    const auto write = [this, x, part](const Var& branch) {
      const Var r = r_ + mix_scale_ * part(1, streams_ + 1);
      const Var b = b_ + post_scale_ * part(streams_ + 1, streams_ + 2);
      return Stream(mix({x, branch}, concat({r, b}, -1), width_));
    };
    return {mix({x}, m_ + mix_scale_ * part(0, 1), width_), write};
  }

 private:
  int64_t streams_, width_;
  float epsilon_;
  Linear w_;
  Parameter mix_scale_, post_scale_, m_, r_, b_;
};

// How the head reads them. The paper sums the streams, and rescales the init to make up for that.
class MeanOfStreams : public Connection {
 public:
  explicit MeanOfStreams(int64_t width) : width_(width) {}

  Reading read(Stream stream) const override {
    const Shape shape = stream.shape();
    return {mean(reshape(stream.value(), {shape[0], shape[1], shape[2] / width_, width_}), 2)};
  }

 private:
  int64_t width_;
};

// Attention Residuals (Kimi Team 2026). The sources v are the embedding and the sum of each block
// of sub-layers so far. A sub-layer reads
//
//   sum_i softmax_i(w . RMSNorm(v_i)) v_i
//
// w starts at zero. That gives Pre-Norm's stream over the number of sources, which a norm undoes.
class DepthAttention : public Module, public Connection {
 public:
  DepthAttention(const Module& parent, const ModelConfig& config, bool starts_block)
      : Module(parent, "connection"),
        starts_block_(starts_block),
        epsilon_(static_cast<float>(config.norm_eps)),
        gain_(declare("norm.weight", {config.width}, ParameterGroup::kVector,
                      Init{Init::kConstant, 1})),
        query_(declare("query", {1, config.width}, ParameterGroup::kVector, Init())) {
    add_cost({.saved_floats = static_cast<double>(config.width)});
  }

  Reading read(Stream stream) const override {
    const std::vector<Var> sources = stream.parts();
    std::vector<Var> scores;
    scores.reserve(sources.size());
    const Var probe = query_ * gain_;
    for (const Var& source : sources) scores.push_back(normed_linear(source, probe, epsilon_));

    const auto write = [this, sources](const Var& branch) {
      std::vector<Var> parts = sources;
      if (starts_block_) parts.push_back(cast(branch, DType::kF32));
      if (!starts_block_) parts.back() = parts.back() + branch;
      return Stream(parts);
    };
    return {mix(sources, softmax(concat(scores, -1)), sources[0].shape()[-1]), write};
  }

 private:
  bool starts_block_;
  float epsilon_;
  Parameter gain_, query_;
};

}  // namespace

std::shared_ptr<const Connection> make_connection(const Module& parent, const ModelConfig& config,
                                                  int64_t index, int64_t count, bool writes) {
  if (config.residual == ResidualKind::kHyperConnections)
    return std::make_shared<HyperConnection>(parent, config, index, writes);
  if (config.residual == ResidualKind::kPlainHyperConnections) {
    if (!writes) return std::make_shared<MeanOfStreams>(config.width);
    return std::make_shared<PlainHyperConnection>(parent, config, index);
  }
  if (config.residual == ResidualKind::kAttention) {
    return std::make_shared<DepthAttention>(parent, config,
                                            index % config.sublayers_per_source(count) == 0);
  }
  return nullptr;
}

}  // namespace tapeformer
