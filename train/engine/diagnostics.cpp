#include "train/engine/diagnostics.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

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
  ForwardWatcher(const ModelConfig& model, Hooks& hooks, Readings& readings)
      : model_(model), readings_(readings), layers_(model.source_layers() + model.layers) {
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
      // A token whose length overflows has no unit vector.
      diagnostics.layers[kTokenSimilarity].push_back(
          std::isfinite(layer.output.total) ? layer.similarity.value() : NAN);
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

  // For each row of x, how many of its `length` places are not padding. A block may have reshaped
  // its batch, and then all count.
  static std::vector<int64_t> real_lengths(const Site& site, const Var& x, int64_t length) {
    std::vector<int64_t> lengths(x.shape()[0], length);
    if (!site.lengths || site.lengths.elements() != x.shape()[0]) return lengths;
    std::ranges::transform(site.lengths.ints(), lengths.begin(),
                           [&](int64_t real) { return std::min(length, real); });
    return lengths;
  }

  // x[rows, length, width] without its padding, as views of [rows, places, width]. Neighbours that
  // have no padding stay together, which makes fewer calls.
  static std::vector<Tensor> real_parts(const Site& site, const Var& x, const Tensor& values) {
    const Shape& shape = x.shape();
    const std::vector<int64_t> lengths = real_lengths(site, x, shape[1]);
    std::vector<Tensor> parts;
    for (int64_t row = 0, rows = 1; row < shape[0]; row += std::exchange(rows, 1)) {
      while (row + rows < shape[0] && lengths[row] == shape[1] && lengths[row + rows] == shape[1])
        ++rows;
      parts.push_back(values.view(row * shape[1] * shape[2], {rows, lengths[row], shape[2]}));
    }
    return parts;
  }

  void add_squares(const Site& site, const Var& x, Mean& mean) {
    for (const Tensor& part : real_parts(site, x, x.value())) {
      readings_.add_norm(part, [&mean, count = static_cast<double>(part.elements())](double norm) {
        mean.add(norm * norm, count);
      });
    }
  }

  // Between any two tokens of a row. For n unit vectors, these add up to |their sum|^2 - n.
  void add_cosines(const Site& site, const Var& x, Mean& mean) {
    const int64_t width = x.shape()[2];
    const Tensor units = Tensor::empty(x.shape());
    kernels().norm({.options = {NormKind::kRmsNorm, 0},
                    .x = x.value(),
                    .gain = Tensor::full({width}, 1 / std::sqrt(static_cast<float>(width))),
                    .statistics = Tensor::empty({x.value().rows(), 2})},
                   {.y = units});
    for (const Tensor& part : real_parts(site, x, units)) {
      const int64_t rows = part.shape()[0], length = part.shape()[1];
      const Tensor sums = Tensor::empty({rows, width});
      kernels().sum({.x = part, .outer = rows, .count = length, .inner = width, .out = {sums}});
      readings_.add_norm(sums,
                         [&mean, length, n = static_cast<double>(rows * length)](double norm) {
                           mean.add(norm * norm - n, n * static_cast<double>(length - 1));
                         });
    }
  }

  // Calls visit(value) for each query of self-attention in x[batch, heads, queries].
  template <typename Visit>
  void for_queries(const Site& site, const Var& x, const Visit& visit) {
    if (site.part == "cross_attention") return;
    readings_.add(
        x.value(), [visit, shape = x.shape(),
                    lengths = real_lengths(site, x, x.shape()[2])](std::span<const float> values) {
          for (int64_t row = 0; row < shape[0] * shape[1]; ++row) {
            for (const float value : values.subspan(row * shape[2], lengths[row / shape[1]]))
              visit(value);
          }
        });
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
    std::vector<Mean>& load = layer_of(site).load;
    load.resize(shape[2]);
    for (const Tensor& part : real_parts(site, chosen, chosen.value())) {
      readings_.add(part, [&load](std::span<const float> marks) {
        for (size_t i = 0; i < marks.size(); ++i) load[i % load.size()].add(marks[i], 1);
      });
    }
  }

  void add_log_z(const Site& /*site*/, const Var& logits) {
    const Shape rows = {logits.value().rows()};
    const kernel::CrossEntropy call{
        {}, logits.value(), Tensor::zeros(rows, DType::kI32), Tensor::empty(rows)};
    kernels().cross_entropy(call, Tensor::empty(rows));
    readings_.add(call.log_sums, [this](std::span<const float> log_sums) {
      for (const float log_sum : log_sums) log_z_.add(log_sum, 1);
    });
  }

  const ModelConfig& model_;
  Readings& readings_;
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
  Readings readings;
  ForwardWatcher watcher(model.config(), hooks, readings);
  const Tensor learning = parameters.values().view(0, {parameters.trainable_size()});
  Tensor before;
  const StepResult result = trainer.step(
      examples,
      [&] {
        read_norms_by_layer(model, parameters.gradients(), readings,
                            diagnostics.layers[kGradientNorm]);
        before = learning.clone();
      },
      &hooks);
  std::vector<double>& weights = diagnostics.layers[kWeightNorm];
  std::vector<double>& ratios = diagnostics.layers[kUpdateRatio];
  read_norms_by_layer(model, before, readings, weights);
  readings.add_norm(before, [&](double norm) { diagnostics.total_weight_norm = norm; });
  kernels().combine({.a = learning, .b = before, .b_scale = -1, .out = {before}});
  read_norms_by_layer(model, before, readings, ratios);
  readings.finish();
  watcher.report(diagnostics);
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
