#include "autograd/ops/added_loss.h"

#include <utility>

#include "autograd/ops/support.h"

namespace tapeformer {
namespace {

thread_local const AddedLossScope::Receiver* loss_receiver = nullptr;

}  // namespace

AddedLossScope::AddedLossScope(Receiver receiver)
    : receiver_(std::move(receiver)),
      outer_(std::exchange(loss_receiver, receiver_ ? &receiver_ : nullptr)) {}

AddedLossScope::~AddedLossScope() { loss_receiver = outer_; }

void add_weighted_loss(const Var& loss, float weight) {
  apply_op({"add_loss", {loss}, weight}, std::vector<Tensor>(),
           [weight, shape = loss.shape()](const Gradients& g) {
             g.add(0, Tensor::full(shape, weight));
           });
}

void add_loss(const Var& loss, float weight) {
  check(loss && loss.shape().elements() == 1, "add_loss: needs one value, not {}", loss.shape());
  if (loss_receiver != nullptr) {
    (*loss_receiver)(loss, weight);
  } else {
    add_weighted_loss(loss, weight);
  }
}

}  // namespace tapeformer
