#include "train/engine/diagnostics.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "autograd/tape.h"
#include "core/kernels.h"
#include "core/tensor_internals.h"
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

// Finds the sub-layers of a block that writes x + f(x) itself, with no Residual to report them. It
// follows the stream from the block's input through additions, norms and scalings.
class StreamTracer : public Recorder {
 public:
  struct Addition {
    Var stream, update;
  };

  void start(const Var& input) { paths_ = {{address(input), {input, input}}}; }
  void stop() { paths_.clear(); }
  // The additions on the way to `output`. None if the stream does not lead there.
  std::vector<Addition> additions(const Var& output) const {
    const Path* path = path_to(output);
    return path != nullptr ? path->additions : std::vector<Addition>();
  }

 private:
  struct Path {
    Var end, stream;  // the stream is the end before any scaling
    int norms = 0;
    std::vector<Addition> additions;
  };

  static const void* address(const Var& x) { return TensorInternals::address(x.value()); }
  const Path* path_to(const Var& x) const {
    const auto found = paths_.find(address(x));
    return found != paths_.end() && found->second.end.shape() == x.shape() ? &found->second
                                                                           : nullptr;
  }

  void record(const Op& op, const std::vector<Var>& outputs) override {
    const bool adds = op.name == "add" || op.name == "add_norm";
    const bool scales = op.name == "multiply", normalises = op.name == "norm";
    if (paths_.empty() || !(adds || scales || normalises || op.name == "cast")) return;
    if (op.inputs.size() < (adds || scales ? 2U : 1U)) return;  // a custom op may have any name
    const Path* from = path_to(op.inputs[0]);
    Var other = op.inputs.back();
    if (adds || scales) {
      other = op.inputs[1];
      // A branch may start with a norm of the stream, so the stream is the one with fewer norms.
      const Path* second = path_to(other);
      if (second != nullptr && (from == nullptr || second->norms < from->norms)) {
        from = second;
        other = op.inputs[0];
      }
    }
    if (from == nullptr || (scales && other.shape().elements() > 1)) return;
    Path path = *from;
    if (adds && other.shape() == path.end.shape()) path.additions.push_back({path.stream, other});
    for (size_t i = 0; i < outputs.size(); ++i) {  // add_norm gives the sum, and then its norm
      path.end = Var(outputs[i].value());
      if (!scales) path.stream = path.end;
      if (normalises || i > 0) ++path.norms;
      paths_[address(path.end)] = path;
    }
  }

  std::map<const void*, Path> paths_;  // each keeps its end, so that no address is used twice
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
      // The kernel's search for the largest starts at the lowest float, and stays there among NaNs.
      const bool has_logit = layer.largest_logit > std::numeric_limits<float>::lowest();
      diagnostics.layers[kLargestLogit].push_back(has_logit ? layer.largest_logit : NAN);
      diagnostics.layers[kEntropy].push_back(layer.entropy.value());
      diagnostics.layers[kTokenSimilarity].push_back(layer.similarity.value());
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
    Mean entropy, similarity;
    double largest_logit = -INFINITY;
    std::vector<Mean> load;  // by expert: whether a token chose it
  };

  Layer& layer_of(const Site& site) {
    return layers_[site.layer + (site.stack == "decoder" ? model_.source_layers() : 0)];
  }

  void enter_block(const Site& /*site*/, const Var& x) {
    block_input_ = x;
    tracer_.start(x);
  }
  void add_residual(const Site& site, const Var& x) { add_squares(site, x, layer_of(site).joined); }
  void add_update(const Site& site, const Var& x) {
    add_squares(site, x, layer_of(site).branch);
    block_input_ = {};
    tracer_.stop();
  }

  // If a block neither uses a Residual nor adds to the stream, its whole change is one update.
  void leave_block(const Site& site, const Var& x) {
    add_squares(site, x, layer_of(site).output);
    add_cosines(site, x, layer_of(site).similarity);
    if (!block_input_) return;
    std::vector<StreamTracer::Addition> additions = tracer_.additions(x);
    if (additions.empty()) additions.push_back({block_input_, x - block_input_});
    for (const auto& [stream, update] : additions) {
      add_residual(site, cast(stream, DType::kF32));
      add_update(site, cast(update, DType::kF32));
    }
  }

  // The places in a row of x that are not padding, where x has `length` of them. A block may have
  // reshaped its batch, and then all count.
  static int64_t real_length(const Site& site, const Var& x, int64_t row, int64_t length) {
    if (!site.lengths || site.lengths.elements() != x.shape()[0]) return length;
    return std::min<int64_t>(length, site.lengths.ints()[row]);
  }

  static void add_squares(const Site& site, const Var& x, Mean& mean) {
    const Shape& shape = x.shape();
    for (int64_t row = 0; row < shape[0]; ++row) {
      const Tensor real = x.value().view(row * shape[1] * shape[2],
                                         {real_length(site, x, row, shape[1]), shape[2]});
      mean.add(std::pow(l2_norm(real), 2), static_cast<double>(real.elements()));
    }
  }

  // Between any two tokens of a row. For n unit vectors, these add up to |their sum|^2 - n.
  static void add_cosines(const Site& site, const Var& x, Mean& mean) {
    const Shape& shape = x.shape();
    const std::span<const float> values = x.value().floats();
    const auto square = [](const auto& vector) {
      return std::transform_reduce(vector.begin(), vector.end(), 0.0, std::plus(),
                                   [](double value) { return value * value; });
    };
    for (int64_t row = 0; row < shape[0]; ++row) {
      std::vector<double> sum(shape[2]);
      const int64_t length = real_length(site, x, row, shape[1]);
      for (int64_t place = 0; place < length; ++place) {
        const auto token = values.subspan((row * shape[1] + place) * shape[2], shape[2]);
        const double scale = 1 / std::sqrt(square(token));
        for (int64_t i = 0; i < shape[2]; ++i) sum[i] += scale * token[i];
      }
      const auto n = static_cast<double>(length);
      mean.add(square(sum) - n, n * (n - 1));
    }
  }

  // Calls visit(value) for each query of self-attention in x[batch, heads, queries].
  template <typename Visit>
  static void for_queries(const Site& site, const Var& x, const Visit& visit) {
    if (site.part == "cross_attention") return;
    const Shape& shape = x.shape();
    const std::span<const float> values = x.value().floats();
    for (int64_t row = 0; row < shape[0] * shape[1]; ++row) {
      const int64_t queries = real_length(site, x, row / shape[1], shape[2]);
      for (const float value : values.subspan(row * shape[2], queries)) visit(value);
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
      for (int64_t i = 0; i < real_length(site, chosen, row, shape[1]) * shape[2]; ++i)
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
  StreamTracer tracer_;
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
  // The optimizer leaves out such an update, which is not to say that it was small.
  if (!std::isfinite(result.gradient_norm)) std::ranges::fill(ratios, NAN);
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
