#pragma once

#include <functional>

#include "autograd/var.h"

namespace tapeformer {

// For its scope, add_loss on this thread hands its arguments to `receiver`, if that is set. A model
// uses it to weigh its blocks' losses by the micro-batch's share of the step.
class AddedLossScope {
 public:
  using Receiver = std::function<void(const Var& loss, float weight)>;

  explicit AddedLossScope(Receiver receiver);
  ~AddedLossScope();
  AddedLossScope(const AddedLossScope&) = delete;
  AddedLossScope& operator=(const AddedLossScope&) = delete;

 private:
  Receiver receiver_;
  const Receiver* outer_;
};

// What add_loss does outside any such scope.
void add_weighted_loss(const Var& loss, float weight);

}  // namespace tapeformer
