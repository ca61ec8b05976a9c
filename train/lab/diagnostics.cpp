#include "train/lab/diagnostics.h"

#include <cmath>

#include "train/lab/measures.h"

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
class ForwardWatcher : public Recorder {
 public:
  explicit ForwardWatcher(const ModelConfig& model) : model_(model), layers_(layer_count(model)) {}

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

  void record(const Op& op, const std::vector<Var>& outputs) override {
    if (op.name == "top_k") chosen_ = outputs[0].value();
    if (op.name == "attention") attention_ = op;  // the mark that follows says whose it was
    if (op.name == "cross_entropy") add_log_z(op.inputs[0].value());
    if (op.name != "branch" && op.name != "stream") return;
    const auto& name = std::any_cast<const std::string&>(op.attributes);
    Layer& layer = layers_[*layer_of(name, model_)];
    if (op.name == "stream") {
      if (name.ends_with(".ffn")) add_squares(stream_of(op).value(), layer.output);
      return;
    }
    if (name.ends_with(".attention")) add_attention(layer);
    if (chosen_) add_load(std::exchange(chosen_, {}), layer);
    add_squares(op.inputs[0].value(), layer.joined);
    add_squares(op.inputs[1].value(), layer.branch);
  }

  void add_squares(const Tensor& x, Mean& mean) const {
    const int64_t width = x.columns();
    for (int64_t row = 0; row < x.shape()[0]; ++row) {
      const Tensor real = x.view(row * x.shape()[1] * width, {lengths_.ints()[row], width});
      mean.add(std::pow(l2_norm(real), 2), static_cast<double>(real.elements()));
    }
  }

  void add_attention(Layer& layer) {
    lengths_ = std::any_cast<const AttentionOptions&>(attention_.attributes).mask.key_lengths;
    const kernel::AttentionDetail detail = attention_detail(attention_, false);
    const Shape& shape = detail.entropies.shape();
    const std::span<const float> entropies = detail.entropies.floats();
    const std::span<const float> largest = detail.largest_scores.floats();
    for (int64_t row = 0; row < shape[0] * shape[1]; ++row) {
      const int64_t first = row * shape[2];
      for (int64_t i = first, end = first + lengths_.ints()[row / shape[1]]; i < end; ++i) {
        layer.entropy.add(entropies[i], 1);
        layer.largest_logit = std::max<double>(layer.largest_logit, largest[i]);
      }
    }
  }

  void add_load(const Tensor& chosen, Layer& layer) const {
    const Shape& shape = chosen.shape();
    const std::span<const float> marks = chosen.floats();
    layer.load.resize(shape[2]);
    for (int64_t row = 0; row < shape[0]; ++row) {
      for (int64_t i = 0; i < lengths_.ints()[row] * shape[2]; ++i)
        layer.load[i % shape[2]].add(marks[row * shape[1] * shape[2] + i], 1);
    }
  }

  void add_log_z(const Tensor& logits) {
    const Shape rows = {logits.rows()};
    const kernel::CrossEntropy call{
        {}, logits, Tensor::zeros(rows, DType::kI32), Tensor::empty(rows)};
    kernels().cross_entropy(call, Tensor::empty(rows));
    for (const float log_sum : call.log_sums.floats()) log_z_.add(log_sum, 1);
  }

  const ModelConfig& model_;
  std::vector<Layer> layers_;
  Op attention_;
  Tensor lengths_, chosen_;
  Mean log_z_;
};

}  // namespace

StepResult diagnosed_step(Trainer& trainer, const Transformer& model,
                          std::span<const Example> examples, Diagnostics& diagnostics) {
  const Parameters& parameters = model.parameters();
  ForwardWatcher watcher(model.config());
  const Tensor learning = parameters.values().view(0, {parameters.trainable_size()});
  Tensor before;
  const StepResult result = trainer.step(examples, [&] {
    diagnostics.layers[kGradientNorm] = norms_by_layer(model, parameters.gradients());
    before = learning.clone();
  });
  watcher.report(diagnostics);
  const std::vector<double> weights = norms_by_layer(model, before);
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
