#pragma once

#include <functional>

#include "train/engine/ranks.h"
#include "train/tasks/task.h"

namespace tapeformer {

struct StepResult {
  double loss = 0;  // the mean over all the batch's targets
  double gradient_norm = 0;
  double lr = 0;
  std::optional<double>
      balance_loss;    // of a mixture of experts: its layers' sum, for the mean sequence
  int64_t tokens = 0;  // that the model read, without padding
  std::optional<double> auxiliary_loss;  // the weighted sum of what blocks gave to add_loss
};

// The `optimizer` section, as it applies to this model.
OptimizerConfig optimizer_settings(const Config& config);

// Takes training steps on a model, which must have its weights and outlive the trainer.
class Trainer {
 public:
  Trainer(const Config& config, Transformer& model, std::shared_ptr<const Task> task);

  // One update. Every rank is given the whole batch, and works on its share of the rows.
  // If the gradient is not finite, the weights stay as they were. So they do if a stop is asked for
  // between two micro-batches of a lone process, which throws Stopped.
  // `before_update` is called while the parameters hold their gradients.
  StepResult step(std::span<const Example> examples,
                  const std::function<void()>& before_update = {}, const Hooks* hooks = nullptr);

  // Takes the leader's weights and optimizer state, and shares each step from then on.
  void join(const Ranks& ranks);

  Optimizer& optimizer() { return optimizer_; }
  DType precision() const { return precision_; }

 private:
  int64_t micro_batch_of(std::span<const Example> left) const;
  Tensor gather_joint(std::span<const Example> examples, int64_t first, int64_t end, double weight,
                      const std::function<Batch(int64_t, int64_t)>& batch_of) const;
  Tensor dropout_keys(int64_t step, int64_t first_row, int64_t rows) const;

  Config config_;
  Transformer& model_;
  std::shared_ptr<const Task> task_;
  Ranks ranks_;
  DType precision_;
  Optimizer optimizer_;
};

}  // namespace tapeformer
