#include "train/tasks/head_fit.h"

#include <algorithm>
#include <cmath>

#include "nn/mup.h"
#include "nn/pooling.h"
#include "train/io/progress.h"
#include "train/tasks/lbfgs.h"
#include "train/tasks/row_task.h"

namespace tapeformer {
namespace {

// [cases, width]
Var states_of_cases(const Transformer& model, const std::vector<Example>& examples, int64_t cases) {
  const ModelConfig& config = model.config();
  const bool by_token = config.pooling == Pooling::kNone;
  std::vector<int64_t> firsts = {0};
  for (const Example& example : examples)
    firsts.push_back(firsts.back() + (by_token ? count_targets({&example, 1}) : 1));
  const Tensor states = Tensor::empty({cases, config.width});
  const auto keep = [&](size_t index, std::span<const float> values) {
    float* next = states.mutable_floats().data() + firsts[index] * config.width;
    for (size_t place = 0; place < (by_token ? examples[index].targets.size() : 1); ++place) {
      if (by_token && examples[index].targets[place] == kNoTarget) continue;
      next = std::ranges::copy(values.subspan(place * config.width, config.width), next).out;
    }
  };
  for_outputs(
      [&](const ModelInput& input) {
        return pool(model.hidden(input), input.tokens.lengths, config.pooling);
      },
      examples, keep);
  return Var(states);
}

float root_mean_square(const Var& x) {
  return std::max(1e-6F, std::sqrt(mean(x * x).value().item()));
}

// Whether the names alone, as the nearest to each row, do well above chance. They do not where they
// are codes, or the model does not know their language.
bool names_tell_classes(const Var& states, const Var& names, const Var& wanted) {
  const auto directions = [](const Var& x) { return unit_length(x - mean(x, 0)); };
  const Tensor nearest = top_k(linear(directions(states), directions(names)), 1).indices.value();
  const float accuracy = mean(gather(wanted, nearest)).value().item();
  const float chance = 1 / static_cast<float>(names.shape()[0]);
  return accuracy >= chance + (1 - chance) / 3;
}

Var identity_times(float scale, int64_t size) {
  const Tensor identity = Tensor::zeros({size, size});
  for (int64_t i = 0; i < size; ++i) identity.mutable_floats()[i * (size + 1)] = scale;
  return Var(identity);
}

void assign(const Parameter& parameter, const Var& values) {
  std::ranges::copy(values.value().floats(), parameter.var().value().mutable_floats().begin());
}

// The pooler that a model comes with was trained for another job, if at all, and loses much of the
// state. This one hands it on, centred, in the range where its activation is nearly linear.
Var through_a_plain_pooler(const Transformer& model, const Var& states) {
  const Parameter weight = model.parameters().find("head.pooler.weight"),
                  bias = model.parameters().find("head.pooler.bias");
  const bool is_tanh = model.config().pooler == PoolerActivation::kTanh;
  if (!weight.frozen() && !bias.frozen()) {
    const Var centre = mean(states, 0);
    const float deviation = 0.5F, scale = deviation / root_mean_square(states - centre);
    assign(weight, identity_times(scale, model.config().width));
    assign(bias, (is_tanh ? 0 : 2 * deviation) - centre * scale);
  }
  const Var x = linear(states, weight, bias);
  return is_tanh ? tanh(x) : activation(Activation::kRelu, x);
}

// A head that begins with a matrix, an activation and a norm keeps those as they are.
Var through_the_transform(const Transformer& model, const Var& states) {
  const ModelConfig& config = model.config();
  const auto named = [&](const char* name) { return model.parameters().find(name); };
  const Var x = linear(states, named("head.transform.weight"), named("head.transform.bias"));
  const Var y = activation(config.head_activation(), x);
  const Parameter gain = named("head.norm.weight"), bias = named("head.norm.bias");
  if (config.norm != NormKind::kDynamicTanh)
    return norm(y, gain, bias, {config.norm, static_cast<float>(config.norm_eps)});
  const Var scaled = tanh(y * named("head.norm.alpha").var()) * gain.var();
  return bias ? scaled + bias.var() : scaled;
}

Var summed_loss(HeadLoss kind, const Var& logits, const Var& wanted) {
  if (kind == HeadLoss::kSoftmax) return -sum(log_softmax(logits) * wanted);
  if (kind == HeadLoss::kSigmoid) return sum(sigmoid_losses(logits, wanted));
  return sum((logits - wanted) * (logits - wanted));
}

}  // namespace

void fit_label_head(const Transformer& model, const std::vector<Example>& examples, HeadLoss loss,
                    const Tensor& targets, const std::vector<Example>& names) {
  const Parameter weight = model.parameters().find("head.output.weight"),
                  bias = model.parameters().find("head.output.bias");
  const int64_t cases = targets.shape()[0];
  if (!weight || weight.frozen() || cases == 0) return;
  const Precision exact(DType::kF32);
  const NoTape no_tape;
  Var states = states_of_cases(model, examples, cases), wanted(targets);
  if (!names.empty()) {
    const Var named = states_of_cases(model, names, std::ssize(names));
    const Var own_class = identity_times(1, std::ssize(names));
    if (names_tell_classes(states, named, wanted)) {  // then each is worth about three rows
      states = concat({states, named, named, named}, 0);
      wanted = concat({wanted, own_class, own_class, own_class}, 0);
    }
  }
  if (model.config().transforms_before_labels()) {
    states = through_the_transform(model, states);
  } else if (model.config().has_pooler()) {
    states = through_a_plain_pooler(model, states);
  }

  // The features have a mean length of 1, so that one penalty suits every model. A head with no
  // bias has the states' mean in its place, as one more feature.
  const bool has_bias = bias && !bias.frozen();
  const Var centre = mean(states, 0);
  const float length =
      root_mean_square(states - centre) * std::sqrt(static_cast<float>(model.config().width));
  const Var features = (has_bias ? states - centre : states) / length;

  // As the C of scikit-learn: the loss counts this many times half the weights' squares.
  const float c = loss == HeadLoss::kSquaredError ? 0.5F : 100;
  Parameters probe;
  const auto declare = [&](const char* name, const Shape& shape) {
    return probe.declare({name, shape, ParameterGroup::kHead, {{shape[0], Init()}}});
  };
  const Parameter slopes = declare("slopes", weight.spec().shape);
  const Parameter offsets = has_bias ? declare("offsets", bias.spec().shape) : Parameter();
  probe.allocate();
  minimise(probe, [&] {
    const Var fit = summed_loss(loss, linear(features, slopes, offsets), wanted);
    return (fit + sum(slopes.var() * slopes.var()) * (0.5F / c)) / static_cast<float>(cases);
  });

  const Var unscaled = Var(slopes.var().value()) / length;
  assign(weight, unscaled * width_ratio(model.config()));
  if (has_bias) assign(bias, Var(offsets.var().value()) - matmul(unscaled, centre));
  note(fmt::format("the head starts from a fit to the frozen model{}",
                   states.shape()[0] > cases ? ", which also reads the names of the classes" : ""));
}

}  // namespace tapeformer
