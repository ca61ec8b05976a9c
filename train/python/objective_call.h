#pragma once

// A call into an objective that is written in Python, and what it is lent.

#include "core/check.h"
#include "train/data/example_source.h"
#include "train/models/compute.h"
#include "train/python/bindings.h"
#include "train/tasks/kinds.h"

namespace tapeformer::python {

// One call into an objective's code. What Python was lent for it works only until it returns.
struct ObjectiveCall {
  const Task* task;
  std::vector<Tokenizer>* alike;  // other models' tokenizers that are known to match the task's
  Random random{0};               // that of the step
  uint64_t samplings = 0;         // so far in this call
};
inline thread_local std::weak_ptr<ObjectiveCall> running_call;

class CallScope {
 public:
  explicit CallScope(const ObjectiveCall& call)
      : call_(std::make_shared<ObjectiveCall>(call)), outer_(std::exchange(running_call, call_)) {}
  ~CallScope() { running_call = outer_; }
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;

 private:
  std::shared_ptr<ObjectiveCall> call_;
  std::weak_ptr<ObjectiveCall> outer_;
};

inline bool is_running(const std::weak_ptr<ObjectiveCall>& call) {
  return !call.expired() && call.lock() == running_call.lock();
}

inline const ObjectiveCall& current_call(const char* what) {
  const ObjectiveCall* call = running_call.lock().get();
  if (call == nullptr)
    refuse("{} works only inside an objective's example, loss or token_loss", what);
  return *call;
}

// A value that points into a step, and so must not be used after the call that it was lent for.
template <typename T>
class Lent {
 public:
  explicit Lent(T value) : value_(std::move(value)) {}

  const T& get() const {
    if (is_running(call_)) return value_;
    refuse("the model or the chunk that a loss is given works only during that call");
  }

 private:
  T value_;
  std::weak_ptr<ObjectiveCall> call_ = running_call;
};

// The run's model, or that model as it was before step 1.
struct RunModel {
  ConstantModel network;
  std::function<ConstantModel()> initial;  // empty if this is that one

  bool learns() const { return static_cast<bool>(initial); }
};

// It owns its examples, so it stays a plain batch after the call that it was made for.
class OwnedBatch {
 public:
  explicit OwnedBatch(std::vector<Example> examples) {
    if (examples.empty()) refuse("a batch needs at least one example");
    const auto storage = std::make_shared<std::vector<Example>>(std::move(examples));
    batch_ = collate(*storage);
    batch_.storage = storage;
  }
  OwnedBatch(Batch batch, std::weak_ptr<ObjectiveCall> call)
      : batch_(std::move(batch)), call_(std::move(call)) {
    batch_.storage =
        std::make_shared<std::vector<Example>>(batch_.examples.begin(), batch_.examples.end());
    batch_.examples = *batch_.storage;
  }

  const Batch& batch() const { return batch_; }

  // For a model that trains on it. Each pass has dropout masks of its own.
  Batch next_pass(const Transformer& model) {
    if (!is_running(call_)) return plain(model);
    Batch batch = batch_;
    batch.input.dropout_keys =
        dropout_keys_of_pass(batch.input.dropout_keys, kPassStride * passes_++);
    return batch;
  }

  Batch plain(const Transformer& model) const {
    for (size_t i = 0; i < batch_.examples.size() && !is_running(call_); ++i) {
      const std::string fault =
          fault_of(batch_.examples[i], model.config(), *model.config().vocab_size);
      if (!fault.empty()) refuse("example {} of the batch: {}", i, fault);
    }
    const ModelInput input =
        device_ == current_device() ? batch_.input : collate(batch_.examples).input;
    return {{input.tokens, input.source}, batch_.targets};
  }

 private:
  static constexpr int64_t kPassStride = 1 << 20;  // Batch::other takes the small numbers

  Batch batch_;
  Device device_ = current_device();  // that its tensors are on
  std::weak_ptr<ObjectiveCall> call_;
  int64_t passes_ = 0;
};

// The classes and functions that an objective's code uses.
void bind_objective_tools(nb::module_& module);

}  // namespace tapeformer::python
