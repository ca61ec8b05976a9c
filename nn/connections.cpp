#include "nn/connections.h"

#include <cmath>

#include "autograd/ops/mixing.h"

namespace tapeformer {
namespace {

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
    Var x = stream.value();
    if (x.shape()[-1] == width_) x = concat(std::vector<Var>(streams_, x), -1);  // the embedding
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
    std::vector<ParameterSpec::Part> biases;
    biases.reserve(size);
    for (int64_t i = 0; i < size; ++i)
      biases.push_back({1, {Init::kConstant, static_cast<float>(bias(i))}});
    const int64_t begin = maps_.empty() ? 0 : maps_.back().end;
    maps_.push_back(
        {begin, begin + size,
         declare(name + "_scale", {1}, ParameterGroup::kVector, Init{Init::kConstant, 0.01F}),
         declare(name + "_bias", {size}, ParameterGroup::kVector, biases)});
  }

  int64_t streams_, width_;
  float epsilon_;
  std::vector<Map> maps_;
  std::optional<Linear> phi_;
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
  if (config.residual == ResidualKind::kAttention) {
    return std::make_shared<DepthAttention>(parent, config,
                                            index % config.sublayers_per_source(count) == 0);
  }
  return nullptr;
}

}  // namespace tapeformer
