#include "train/engine/trainer.h"

#include <algorithm>

#include "autograd/tape.h"
#include "core/random.h"
#include "nn/mup.h"
#include "train/engine/gradient_sum.h"
#include "train/io/progress.h"
#include "train/models/compute.h"

namespace tapeformer {

// Under muP, gradients shrink as the model grows, so Adam's epsilon must too.
OptimizerConfig optimizer_settings(const Config& config) {
  OptimizerConfig settings = config.optimizer;
  settings.eps /= width_ratio(config.model) * depth_ratio(config.model);
  return settings;
}

Trainer::Trainer(const Config& config, Transformer& model, std::shared_ptr<const Task> task)
    : config_(config),
      model_(model),
      task_(std::move(task)),
      precision_(choose_compute(config).precision),
      optimizer_(model.parameters(), optimizer_settings(config)) {}

void Trainer::join(const Ranks& ranks) {
  ranks_ = ranks;
  ranks.broadcast(model_.parameters().values().mutable_floats());
  for (const Tensor& moments : optimizer_.moments()) ranks.broadcast(moments.mutable_floats());
  optimizer_.set_steps(ranks.largest(static_cast<int>(optimizer_.steps())));
}

StepResult Trainer::step(std::span<const Example> examples,
                         const std::function<void()>& before_update, const Hooks* hooks) {
  const Precision precision(precision_);
  const int64_t step = optimizer_.steps() + 1;
  // Every target weighs the same, whichever rank and micro-batch it falls to.
  const auto targets = static_cast<double>(std::max<int64_t>(1, count_targets(examples)));
  int64_t first = ranks_.first_of(std::ssize(examples));
  int64_t end = ranks_.first_of(std::ssize(examples), 1);
  // A rank without a row runs one at a weight of 0, and so sends zeros when the others send.
  const double weight = first < end ? 1 : 0;
  if (first == end) std::tie(first, end) = std::pair(0, 1);

  const auto batch_of = [&](int64_t begin, int64_t rows) {
    Batch batch = collate(examples.subspan(begin, rows));
    batch.step = examples;
    batch.input.dropout_keys = dropout_keys(step, begin, rows);
    batch.input.hooks = hooks;
    return batch;
  };
  const Tensor joint = gather_joint(examples, first, end, weight, batch_of);

  std::optional<GradientSum> over_ranks;
  if (ranks_.count > 1) over_ranks.emplace(model_.parameters());
  Var loss(Tensor::zeros({}));
  AuxiliaryLosses auxiliary{static_cast<float>(weight / static_cast<double>(examples.size()))};
  for (int64_t rows = 0; first < end; first += rows) {
    if (rows > 0 && !over_ranks && stop_requests() > 0) {
      model_.parameters().clear_gradients();
      throw Stopped();
    }
    rows = micro_batch_of(examples.subspan(first, end - first));
    Batch batch = batch_of(first, rows);
    batch.joint = joint;
    batch.input.auxiliary = &auxiliary;
    batch.input.recompute = config_.train.recompute;
    if (over_ranks && first + rows == end) {
      batch.input.gradients_ready = [&](int64_t offset) { over_ranks->ready(offset); };
    }
    batch.weight = static_cast<float>(weight / targets);
    Tape tape;
    const Var batch_loss = task_->loss(model_, batch);
    if (batch_loss.needs_gradient()) tape.backward(batch_loss, Tensor::full({}, batch.weight));
    loss = loss + Var(batch_loss.value());
  }
  if (over_ranks) over_ranks->finish();

  if (before_update) before_update();
  const double factor = rate_factor(config_.schedule, step, config_.train.steps);
  const Tensor gradient_norm = optimizer_.step(factor);

  StepResult result{ranks_.sum(weight * loss.value().item()) / targets, gradient_norm.item(),
                    factor * config_.optimizer.lr};
  if (config_.model.experts > 1) result.balance_loss = ranks_.sum(auxiliary.totals["balance_loss"]);
  if (const double added = ranks_.sum(auxiliary.totals["auxiliary_loss"]); added != 0)
    result.auxiliary_loss = added;
  for (const Example& example : examples) {
    result.tokens += std::ssize(example.tokens) + source_length(example);
    for (const Ids& other : example.others) result.tokens += std::ssize(other);
  }
  return result;
}

// How many of these rows go next. Long rows are cut into even parts, so that no part is tiny.
int64_t Trainer::micro_batch_of(std::span<const Example> left) const {
  const int64_t rows = std::min(config_.train.micro_batch(), std::ssize(left));
  if (!config_.train.micro_batch_tokens) return rows;
  int64_t longest = 1;
  for (const Example& example : left.first(rows))
    longest = std::max(longest, std::ssize(example.tokens) + source_length(example));
  const int64_t fitting = std::max<int64_t>(1, *config_.train.micro_batch_tokens / longest);
  const int64_t parts = (rows - 1) / fitting + 1;
  return (rows - 1) / parts + 1;
}

// Each rank fills in its own rows, [first, end), and the sum over the ranks has them all.
Tensor Trainer::gather_joint(std::span<const Example> examples, int64_t first, int64_t end,
                             double weight,
                             const std::function<Batch(int64_t, int64_t)>& batch_of) const {
  const int64_t all = std::ssize(examples);
  Tensor joint;
  if (ranks_.count == 1 && micro_batch_of(examples) == all) return joint;
  for (int64_t rows = 0; first < end; first += rows) {
    rows = micro_batch_of(examples.subspan(first, end - first));
    const Tensor part = task_->joint_part(model_, batch_of(first, rows));
    if (!part) return joint;
    if (!joint) joint = Tensor::zeros(part.shape().with(0, all));
    if (weight > 0)
      std::ranges::copy(part.floats(),
                        joint.mutable_floats().begin() + first * (part.elements() / rows));
  }
  ranks_.sum(joint.mutable_floats());
  return joint;
}

// A row's key depends on its place in the whole batch, so micro-batching changes no mask.
Tensor Trainer::dropout_keys(int64_t step, int64_t first_row, int64_t rows) const {
  Ids keys;
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    Random random = Random(config_.seed).fork("dropout").fork(step).fork(row);
    for (int half = 0; half < 2; ++half) keys.push_back(static_cast<int32_t>(random.bits()));
  }
  return Tensor::from_ints({rows, 2}, keys);
}

}  // namespace tapeformer
