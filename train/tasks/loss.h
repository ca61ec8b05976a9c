#pragma once

// Losses, and the two ways to compute one over the vocabulary. In both, the head runs on the scored
// positions only, a chunk of them at a time, so the logits of a whole batch are never in memory.

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "autograd/tape.h"
#include "train/data/batch.h"

namespace tapeformer {

// A mean that is gathered over batches and ranks.
struct RunningMean {
  double total = 0, count = 0;

  double value() const { return total / std::max(1.0, count); }
  void operator+=(const RunningMean& more) {
    total += more.total;
    count += more.count;
  }
};
using Means = std::map<std::string, RunningMean>;

// The mean of all the elements of `values`, for a metric.
RunningMean mean_of(const Var& values);

// The summed loss of one batch, with any metrics to log. It can be scaled, and added to another.
//
// It is not a Var, because token_loss runs the head's backward pass chunk by chunk, and so must
// first know the weight that the loss ends up with. That work waits until `backward` is called.
class Loss {
 public:
  struct Result {
    Tensor sum;  // a scalar
    Means metrics;
  };
  // Finishes the computation, and adds to the metrics. `weight` will be the gradient of the scalar
  // that it returns; without one, no backward pass follows.
  using Deferred = std::function<Var(std::optional<float> weight, Means& metrics)>;

  // The sum of `losses`, which may have any shape.
  Loss(const Var& losses, Means metrics = {});  // NOLINT(google-explicit-constructor)

  // Adds the gradient of `weight` times this loss to the parameters' gradients. `tape` is the one
  // that was open while the loss was made, and must still be.
  Result backward(Tape& tape, float weight = 1) const;
  // The same result, with no gradient.
  Result value() const;

  friend Loss operator+(const Loss& a, const Loss& b);
  friend Loss operator*(const Loss& loss, float scale);
  friend Loss operator*(float scale, const Loss& loss) { return loss * scale; }

 private:
  friend class Task;
  friend class ScoredPositions;
  explicit Loss(Deferred finish) : finish_(std::move(finish)) {}

  Deferred finish_;
  bool is_of_base_ = false;  // whether it is the loss of an objective's base, unchanged
};

// f32 [examples, length]: the log-probability of each target, and 0 where there is none. This is an
// op like any other. Past one chunk, its backward pass computes the head again.
Var log_probs(const Transformer& model, const Batch& batch);
Var log_probs(const ConstantModel& model, const Batch& batch);

// f32 [examples, length, vocabulary], all at once.
Var constant_logits(const ConstantModel& model, const Batch& batch);

// Some of a batch's targets, in order.
struct Chunk {
  Tensor targets;  // i32 [targets]
  // Another model's logits at the same places, [targets, vocabulary]. Its blocks run once for the
  // batch, and its head for each chunk.
  std::function<Var(const ConstantModel&)> logits;
  Means& metrics;  // add to these
  // f32 [targets]: for each target, the value of this name that its example has.
  std::function<Var(const std::string& name)> value;
};

// From logits of [targets, vocabulary] to the loss of each target, [targets].
using TokenLoss = std::function<Var(const Var& logits, const Chunk& chunk)>;

// A loss for each target. Each chunk's backward pass follows its forward pass at once, so this is
// faster than log_probs, which computes the head twice. The model must outlive the result.
Loss token_loss(const Transformer& model, const Batch& batch, const TokenLoss& loss);
// That, with cross-entropy.
Loss token_loss(const Transformer& model, const Batch& batch, const LossOptions& options = {});

struct TokenPredictions {
  double nats = 0;  // the summed cross-entropy
  Ids likeliest;    // for each target, in order
  Means metrics;    // those of `own`, and its mean as "objective"
};
// With no tape. `own`, if given, is computed on the same logits.
TokenPredictions predict_tokens(const Transformer& model, const Batch& batch,
                                const TokenLoss& own = {});

// The metric that holds an objective's own loss, where the validation loss is its base's.
constexpr const char* kObjectiveMetric = "objective";

// Throws an InputError if a log could not hold one of these under its name.
void check_metric_names(const Means& metrics);

// How many positions' logits are in memory at once.
int64_t head_chunk_rows(const ModelConfig& model);

}  // namespace tapeformer
