#pragma once

#include <functional>

#include "train/engine/ranks.h"
#include "train/tasks/kinds.h"

namespace tapeformer {

struct StepResult {
  double loss = 0;  // the sum over the batch, divided as its task says
  double gradient_norm = 0;
  double lr = 0;
  std::optional<double>
      balance_loss;    // of a mixture of experts: its layers' sum, for the mean sequence
  int64_t tokens = 0;  // that the model read, without padding
  std::optional<double> auxiliary_loss;   // the weighted sum of what was given to add_loss
  std::map<std::string, double> metrics;  // the means of those that the loss gave
  std::optional<StopRequest> stop;        // the same on every rank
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

  // A function that gives the parameters the gradients of the latest step's loss, on the first
  // micro-batch of these examples. It computes in f32, without dropout, and on this rank alone.
  std::function<void()> plain_backward(std::span<const Example> examples, const Hooks* hooks) const;

  // Takes the leader's weights and optimizer state, and shares each step from then on.
  void join(const Ranks& ranks);

  // Takes a revised length of the run, which the learning rate's schedule follows.
  void set_length(const TrainConfig& train) {
    config_.train.steps = train.steps;
    config_.train.revisions = train.revisions;
  }

  Optimizer& optimizer() { return optimizer_; }
  DType precision() const { return precision_; }

 private:
  using PartOfStep = std::function<Tensor(const Batch&)>;
  // This rank's rows, [first, end), and their weight, which is 1 or 0.
  struct Share {
    int64_t first, end;
    double weight;
  };

  Loss::Result backward(Batch& batch, AuxiliaryLosses& auxiliary, double weight) const;
  Step new_step(int64_t number, std::span<const Example> examples) const;
  std::optional<StopRequest> stop_request() const;
  Share share_of(const Step& step) const;
  Batch next_batch(const Step& step, int64_t first, int64_t end, const Hooks* hooks) const;
  int64_t micro_batch_of(std::span<const Example> left) const;
  Tensor gather(const Step& step, const Hooks* hooks, const PartOfStep& part_of) const;
  Tensor dropout_keys(int64_t step, int64_t first_row, int64_t rows) const;

  Config config_;
  Transformer& model_;
  std::shared_ptr<const Task> task_;
  Ranks ranks_;
  DType precision_;
  Optimizer optimizer_;
};

}  // namespace tapeformer
