#include "train/runs/step_count.h"

#include "train/data/epoch_order.h"

namespace tapeformer {

void train_in_epochs(RunSetup& run) {
  run.training = in_epochs(std::move(run.training));
  TrainConfig& train = run.config.train;
  if (!train.epochs) return;
  continue_epoch(run);
  const EpochOrder& order = *run.training->epoch_order();
  train.steps = order.last_step_of(*train.epochs, train.batch_size);
  if (!run.config.origins.contains("train.eval_every"))
    train.eval_every = order.steps_per_epoch(train.batch_size);
}

void continue_epoch(RunSetup& run) {
  if (EpochOrder* order = run.training->epoch_order())
    order->continue_after(run.config.seed, run.state.earlier_batch_sizes);
}

}  // namespace tapeformer
