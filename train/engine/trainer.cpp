#include "train/engine/trainer.h"

#include <algorithm>
#include <cmath>

#include "autograd/ops/added_loss.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "core/random.h"
#include "nn/mup.h"
#include "train/engine/evaluation.h"
#include "train/engine/gradient_sum.h"
#include "train/engine/initial_model.h"
#include "train/engine/qk_clip.h"
#include "train/io/progress.h"
#include "train/models/compute.h"

namespace tapeformer {

// Under muP, gradients shrink as the model grows, so Adam's epsilon must too.
OptimizerConfig optimizer_settings(const Config& config) {
  OptimizerConfig settings = config.optimizer;
  settings.eps /= width_ratio(config.model) * depth_ratio(config.model);
  return settings;
}

static int64_t sequences_in(std::span<const Example> rows) {
  int64_t count = 0;
  for (const Example& row : rows) count += 1 + std::ssize(row.others);
  return count;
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
  Step step = new_step(optimizer_.steps() + 1, examples);
  step.rank = ranks_.index;
  step.ranks = ranks_.count;
  step.sum_over_ranks = [&](std::span<float> values) { ranks_.sum(values); };
  step.can_be_cut_short = ranks_.count == 1;
  task_->setup().shared->stop.reset();
  step.is_split = ranks_.count > 1 || micro_batch_of(examples) < std::ssize(examples);
  step.gather = [&](const PartOfStep& part) { return gather(step, hooks, part); };
  {
    const NoTape no_tape;
    task_->prepare_step(model_, step);
  }
  check(!step.examples.empty(), "prepare_step must leave at least one example");
  // Every target or row weighs the same, whichever rank and micro-batch it falls to.
  const double counted = task_->divisor(step.examples);
  const double divisor = counted > 0 ? counted : 1;
  const auto [first, end, weight] = share_of(step);
  StepResult result;
  for (const Example& example : step.examples) result.tokens += row_length(example);
  const auto sequences = static_cast<double>(sequences_in(step.examples));

  std::optional<QkClip> clip;
  if (config_.train.qk_clip > 0) clip.emplace(model_, config_.train.qk_clip, hooks);
  std::optional<GradientSum> over_ranks;
  if (ranks_.count > 1) over_ranks.emplace(model_.parameters());
  Var loss(Tensor::zeros({}));
  Means metrics = step.metrics;
  check_metric_names(metrics);
  AuxiliaryLosses auxiliary{static_cast<float>(weight / sequences)};
  for (int64_t next = first; next < end;) {
    if (next > first && !over_ranks && stop_requests() > 0) {
      model_.parameters().clear_gradients();
      throw Stopped();
    }
    Batch batch = next_batch(step, next, end, clip ? clip->hooks() : hooks);
    next += std::ssize(batch.examples);
    if (over_ranks && next == end) {
      batch.input.gradients_ready = [&](int64_t offset) { over_ranks->ready(offset); };
    }
    const Loss::Result part = backward(batch, auxiliary, weight / divisor);
    loss = loss + Var(part.sum);
    for (const auto& [name, mean] : part.metrics)
      metrics[name] += {weight * mean.total, weight * mean.count};
  }
  if (over_ranks) over_ranks->finish();
  if (clip) clip->gather(ranks_);

  if (before_update) before_update();
  const double factor =
      rate_factor(config_.schedule, step.number, config_.train.steps, config_.train.revisions);
  const Tensor gradient_norm = optimizer_.step(factor);

  result.loss = ranks_.sum(weight * loss.value().item()) / divisor;
  result.gradient_norm = gradient_norm.item();
  if (clip && std::isfinite(result.gradient_norm)) clip->shrink_weights();
  result.lr = factor * config_.optimizer.lr;
  sum_over_ranks(metrics, ranks_);
  for (const auto& [name, mean] : metrics) result.metrics[name] = mean.value();
  // A surrogate that is not finite stays the loss, so that the run is seen to diverge.
  if (step.logged_loss && std::isfinite(result.loss))
    result.metrics["surrogate_loss"] = std::exchange(result.loss, *step.logged_loss);
  result.stop = stop_request();
  if (config_.model.experts > 1) result.balance_loss = ranks_.sum(auxiliary.totals["balance_loss"]);
  if (const double added = ranks_.sum(auxiliary.totals["auxiliary_loss"]); added != 0)
    result.auxiliary_loss = added;
  return result;
}

Step Trainer::new_step(int64_t number, std::span<const Example> examples) const {
  return {.number = number,
          .examples = {examples.begin(), examples.end()},
          .random = Random(config_.seed).fork("objective").fork(number)};
}

// One rank's request holds for all. Its reason travels as the name of a metric does.
std::optional<StopRequest> Trainer::stop_request() const {
  const std::optional<StopRequest>& own = task_->setup().shared->stop;
  const int steps =
      ranks_.largest(own ? static_cast<int>(std::min<int64_t>(own->steps_in_a_row, INT32_MAX)) : 0);
  if (steps == 0) return std::nullopt;
  Means reasons;
  if (own) reasons.try_emplace(own->reason);
  sum_over_ranks(reasons, ranks_);
  return StopRequest{reasons.begin()->first, steps};
}

// The forward and the backward pass of one micro-batch, whose summed loss has this weight.
Loss::Result Trainer::backward(Batch& batch, AuxiliaryLosses& auxiliary, double weight) const {
  batch.input.auxiliary = &auxiliary;
  batch.input.recompute = config_.train.recompute;
  // What the objective or a hook gives to add_loss is weighed as a block's is.
  const AddedLossScope added([&](const Var& mean, float factor) {
    const auto count = static_cast<float>(sequences_in(batch.examples));
    Pass{.auxiliary = &auxiliary}.add_summed_loss("auxiliary_loss",
                                                  cast(mean, DType::kF32) * (factor * count));
  });
  Tape tape;
  return task_->loss(model_, batch).backward(tape, static_cast<float>(weight));
}

std::function<void()> Trainer::plain_backward(std::span<const Example> examples,
                                              const Hooks* hooks) const {
  const Precision precision(DType::kF32);
  const auto step = std::make_shared<Step>(
      new_step(optimizer_.steps(), examples.first(micro_batch_of(examples))));
  const auto whole = [this, &step = *step, hooks] {
    Batch batch = batch_for(*task_, model_, step.examples, hooks);
    batch.step = &step;
    return batch;
  };
  step->gather = [whole](const PartOfStep& part_of) { return part_of(whole()); };
  const NoTape no_tape;
  task_->prepare_step(model_, *step);
  const double counted = task_->divisor(step->examples);
  return [this, step, whole, counted] {
    const Precision in_f32(DType::kF32);
    AuxiliaryLosses auxiliary{1 / static_cast<float>(sequences_in(step->examples))};
    Batch batch = whole();
    backward(batch, auxiliary, counted > 0 ? 1 / counted : 1);
  };
}

// A rank without a row runs one at a weight of 0, and so sends zeros when the others send.
Trainer::Share Trainer::share_of(const Step& step) const {
  const int64_t first = ranks_.first_of(std::ssize(step.examples));
  const int64_t end = ranks_.first_of(std::ssize(step.examples), 1);
  return first < end ? Share{first, end, 1} : Share{0, 1, 0};
}

// The micro-batch that starts at the row `first`, and goes no further than `end`.
Batch Trainer::next_batch(const Step& step, int64_t first, int64_t end, const Hooks* hooks) const {
  const std::span<const Example> left = std::span(step.examples).subspan(first, end - first);
  Batch batch = batch_for(*task_, model_, left.first(micro_batch_of(left)), hooks);
  batch.input.dropout_keys = dropout_keys(step.number, first, std::ssize(batch.examples));
  batch.step = &step;
  return batch;
}

// How many of these rows go next. Long rows are cut into even parts, so that no part is tiny.
int64_t Trainer::micro_batch_of(std::span<const Example> left) const {
  const int64_t rows = std::min<int64_t>(config_.train.micro_batch(), std::ssize(left));
  if (!config_.train.micro_batch_tokens) return rows;
  int64_t longest = 1;
  for (const Example& example : left.first(rows)) longest = std::max(longest, row_length(example));
  const int64_t fitting = std::max<int64_t>(1, *config_.train.micro_batch_tokens / longest);
  const int64_t parts = (rows - 1) / fitting + 1;
  return (rows - 1) / parts + 1;
}

// Each rank fills in its own rows, and the sum over the ranks has them all.
Tensor Trainer::gather(const Step& step, const Hooks* hooks, const PartOfStep& part_of) const {
  const auto [first, end, weight] = share_of(step);
  Tensor whole;
  for (int64_t next = first; next < end;) {
    const Batch batch = next_batch(step, next, end, hooks);
    const int64_t rows = std::ssize(batch.examples);
    const Tensor part = part_of(batch);
    if (part && !whole && part.shape().rank() > 0)
      whole = Tensor::zeros(part.shape().with(0, std::ssize(step.examples)));
    check(whole && part && part.shape() == whole.shape().with(0, rows),
          "Step::gather needs a result of one shape for each row");
    if (weight > 0)
      std::ranges::copy(part.floats(),
                        whole.mutable_floats().begin() + next * (part.elements() / rows));
    next += rows;
  }
  ranks_.sum(whole.mutable_floats());
  return whole;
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
