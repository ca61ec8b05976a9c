#include "train/trainer.h"

#include "autograd/tape.h"
#include "core/random.h"
#include "train/loss.h"

namespace tapeformer {

Trainer::Trainer(const Config& config, Transformer& model)
    : config_(config),
      model_(model),
      precision_(prepare_device(config)),
      optimizer_(model.parameters(), config.optimizer) {}

StepResult Trainer::step(std::span<const Example> examples,
                         const std::function<void()>& before_update) {
  const Precision precision(precision_);
  const int64_t step = optimizer_.steps() + 1;
  const LossOptions options{static_cast<float>(config_.objective.label_smoothing),
                            static_cast<float>(config_.objective.z_loss)};
  // Every target weighs the same, whichever micro-batch it falls in.
  const auto targets = static_cast<double>(std::max<int64_t>(1, count_targets(examples)));

  Var loss(Tensor::zeros({}));
  const int64_t micro_batch = config_.train.micro_batch();
  for (int64_t first = 0; first < std::ssize(examples); first += micro_batch) {
    const int64_t rows = std::min(micro_batch, std::ssize(examples) - first);
    Batch batch = collate(examples.subspan(first, rows));
    batch.input.dropout_keys = dropout_keys(step, first, rows);
    batch.input.recompute = config_.train.recompute;
    loss = loss + Var(backpropagate(model_, batch, options, static_cast<float>(1 / targets)));
  }
  if (before_update) before_update();
  const double factor = rate_factor(config_.schedule, step, config_.train.steps);
  const Tensor gradient_norm = optimizer_.step(factor);

  StepResult result{loss.value().item() / targets, gradient_norm.item(),
                    factor * config_.optimizer.lr};
  for (const Example& example : examples) {
    result.tokens += std::ssize(example.tokens) + std::ssize(example.source);
  }
  return result;
}

// A row's key depends on its place in the whole batch, so micro-batching changes no mask.
Tensor Trainer::dropout_keys(int64_t step, int64_t first_row, int64_t rows) const {
  if (config_.model.dropout == 0) return {};
  Ids keys;
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    Random random = Random(config_.seed).fork("dropout").fork(step).fork(row);
    for (int half = 0; half < 2; ++half) keys.push_back(static_cast<int32_t>(random.bits()));
  }
  return Tensor::from_ints({rows, 2}, keys);
}

}  // namespace tapeformer
