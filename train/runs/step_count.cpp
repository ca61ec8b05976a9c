#include "train/runs/step_count.h"

#include <algorithm>
#include <cmath>

namespace tapeformer {

void train_in_epochs(RunSetup& run) {
  run.training = in_epochs(std::move(run.training));
  TrainConfig& train = run.config.train;
  if (!train.epochs) return;
  const int64_t each = steps_per_epoch(*run.training, train.batch_size);
  train.steps = static_cast<int64_t>(
      std::clamp(std::ceil(*train.epochs * static_cast<double>(each)), 1.0, 1e9));
  if (!run.config.origins.contains("train.eval_every")) train.eval_every = each;
}

}  // namespace tapeformer
