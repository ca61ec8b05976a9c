#include "train/engine/diagnostics.h"

#include <cmath>

#include "core/kernels.h"
#include "train/engine/measures.h"

namespace tapeformer {
namespace {

struct Mean {
  void add(double sum, double items) {
    total += sum;
    count += items;
  }
  double value() const { return total / count; }

  double total = 0, count = 0;
};

// Gathers statistics over all the micro-batches of a step, leaving out the padding.
class ForwardWatcher {
 public:
  ForwardWatcher(const ModelConfig& model, Hooks& hooks)
      : model_(model), layers_(model.source_layers() + model.layers) {
    const auto on = [&](Site::Role role, void (ForwardWatcher::*handle)(const Site&, const Var&)) {
      hooks.read(role, std::bind_front(handle, this));
    };
    on(Site::kInput, &ForwardWatcher::enter_block);
    on(Site::kEntropy, &ForwardWatcher::add_entropies);
    on(Site::kLargestScore, &ForwardWatcher::add_scores);
    on(Site::kResidual, &ForwardWatcher::add_residual);
    on(Site::kUpdate, &ForwardWatcher::add_update);
    on(Site::kRouting, &ForwardWatcher::add_load);
    on(Site::kLogits, &ForwardWatcher::add_log_z);
    read_streams(hooks, model, std::bind_front(&ForwardWatcher::leave_block, this));
  }

  void report(Diagnostics& diagnostics) const {
    for (const Layer& layer : layers_) {
      diagnostics.layers[kStreamRms].push_back(std::sqrt(layer.output.value()));
      diagnostics.layers[kBranchRatio].push_back(
          std::sqrt(layer.branch.total / layer.joined.total));
      diagnostics.layers[kLargestLogit].push_back(layer.largest_logit);
      diagnostics.layers[kEntropy].push_back(layer.entropy.value());
      if (layer.load.empty()) continue;
      std::vector<double>& shares = diagnostics.expert_load.emplace_back();
      for (const Mean& chosen : layer.load)
        shares.push_back(chosen.value() / static_cast<double>(model_.experts_per_token()));
    }
    diagnostics.log_z = log_z_.value();
  }

 private:
  struct Layer {
    Mean output, branch, joined;  // squares: of the block's output, its branches, what they join
    Mean entropy;
    double largest_logit = -INFINITY;
    std::vector<Mean> load;  // by expert: whether a token chose it
  };

  Layer& layer_of(const Site& site) {
    return layers_[site.layer + (site.stack == "decoder" ? model_.source_layers() : 0)];
  }

  void enter_block(const Site& /*site*/, const Var& x) { block_input_ = x; }
  void add_residual(const Site& site, const Var& x) { add_squares(site, x, layer_of(site).joined); }
  void add_update(const Site& site, const Var& x) {
    add_squares(site, x, layer_of(site).branch);
    block_input_ = {};
  }

  // A block that uses no Residual shows no updates, so its whole change counts as one.
  void leave_block(const Site& site, const Var& x) {
    add_squares(site, x, layer_of(site).output);
    if (!block_input_) return;
    add_residual(site, block_input_);
    add_update(site, x - block_input_);
  }

  static void add_squares(const Site& site, const Var& x, Mean& mean) {
    const Shape& shape = x.shape();
    for (int64_t row = 0; row < shape[0]; ++row) {
      const Tensor real =
          x.value().view(row * shape[1] * shape[2], {site.lengths.ints()[row], shape[2]});
      mean.add(std::pow(l2_norm(real), 2), static_cast<double>(real.elements()));
    }
  }

  // Calls visit(value) for each query of self-attention in x[batch, heads, queries].
  template <typename Visit>
  static void for_queries(const Site& site, const Var& x, const Visit& visit) {
    if (site.part == "cross_attention") return;
    const Shape& shape = x.shape();
    const std::span<const float> values = x.value().floats();
    for (int64_t row = 0; row < shape[0] * shape[1]; ++row) {
      for (const float value : values.subspan(row * shape[2], site.lengths.ints()[row / shape[1]]))
        visit(value);
    }
  }

  void add_entropies(const Site& site, const Var& x) {
    for_queries(site, x,
                [&layer = layer_of(site)](double entropy) { layer.entropy.add(entropy, 1); });
  }

  void add_scores(const Site& site, const Var& x) {
    for_queries(site, x, [&largest = layer_of(site).largest_logit](double score) {
      largest = std::max(largest, score);
    });
  }

  void add_load(const Site& site, const Var& chosen) {
    const Shape& shape = chosen.shape();
    const std::span<const float> marks = chosen.value().floats();
    std::vector<Mean>& load = layer_of(site).load;
    load.resize(shape[2]);
    for (int64_t row = 0; row < shape[0]; ++row) {
      for (int64_t i = 0; i < site.lengths.ints()[row] * shape[2]; ++i)
        load[i % shape[2]].add(marks[row * shape[1] * shape[2] + i], 1);
    }
  }

  void add_log_z(const Site& /*site*/, const Var& logits) {
    const Shape rows = {logits.value().rows()};
    const kernel::CrossEntropy call{
        {}, logits.value(), Tensor::zeros(rows, DType::kI32), Tensor::empty(rows)};
    kernels().cross_entropy(call, Tensor::empty(rows));
    for (const float log_sum : call.log_sums.floats()) log_z_.add(log_sum, 1);
  }

  const ModelConfig& model_;
  std::vector<Layer> layers_;
  Var block_input_;
  Mean log_z_;
};

}  // namespace

StepResult diagnosed_step(Trainer& trainer, const Transformer& model,
                          std::span<const Example> examples, Diagnostics& diagnostics,
                          Hooks hooks) {
  const Parameters& parameters = model.parameters();
  ForwardWatcher watcher(model.config(), hooks);
  const Tensor learning = parameters.values().view(0, {parameters.trainable_size()});
  Tensor before;
  const StepResult result = trainer.step(
      examples,
      [&] {
        diagnostics.layers[kGradientNorm] = norms_by_layer(model, parameters.gradients());
        before = learning.clone();
      },
      &hooks);
  watcher.report(diagnostics);
  const std::vector<double>& weights = diagnostics.layers[kWeightNorm] =
      norms_by_layer(model, before);
  diagnostics.total_weight_norm = l2_norm(before);
  kernels().combine({.a = learning, .b = before, .b_scale = -1, .out = {before}});
  std::vector<double>& ratios = diagnostics.layers[kUpdateRatio] = norms_by_layer(model, before);
  for (size_t layer = 0; layer < ratios.size(); ++layer) {
    if (ratios[layer] != 0) ratios[layer] /= weights[layer];  // a frozen layer has neither
  }
  return result;
}

std::vector<float> sample_logits(const Transformer& model, const Example& example) {
  const Var hidden = model.hidden(collate({&example, 1}).input);
  const int64_t length = hidden.shape()[1];
  const int64_t count = std::min<int64_t>(16, length);
  Ids places;
  for (int64_t i = 1; i <= count; ++i)
    places.push_back(static_cast<int32_t>(i * length / count - 1));
  const Var rows = reshape(hidden, {length, hidden.shape()[2]});
  return model.head(embedding(rows, Tensor::from_ints({count}, places))).value().to_vector();
}

double rms_difference(const std::vector<float>& a, const std::vector<float>& b) {
  if (a.size() != b.size()) return NAN;
  Mean squares;
  for (size_t i = 0; i < a.size(); ++i) squares.add(std::pow(a[i] - b[i], 2), 1);
  return std::sqrt(squares.value());
}

}  // namespace tapeformer
