// Softmax, and losses.

#include "autograd/ops/support.h"

namespace tapeformer {

Var softmax(const Var& x) {
  check_real("softmax", x);
  const Tensor y = empty_like(x.value());
  kernels().softmax(x.value(), y);
  return apply_op({"softmax", {x}}, y, [y](const Gradients& g) {
    kernels().softmax_backward(y, g.output(), g.input(0));
  });
}

Var log_softmax(const Var& x) {
  check_real("log_softmax", x);
  const Tensor y = Tensor::empty(x.shape());
  kernels().log_softmax(x.value(), y);
  return apply_op({"log_softmax", {x}}, y, [y](const Gradients& g) {
    kernels().log_softmax_backward(y, g.output(), g.input(0));
  });
}

Var cross_entropy(const Var& logits, const Tensor& targets, const LossOptions& options) {
  check_real("cross_entropy", logits);
  check_ids("cross_entropy", "targets", targets);
  check(targets.elements() == logits.value().rows(),
        "cross_entropy: targets of {} for logits of {}. Each row needs one", targets.shape(),
        logits.shape());
  const kernel::CrossEntropy call{options, logits.value(), targets, Tensor::empty(targets.shape())};
  const Tensor losses = Tensor::empty(targets.shape());
  kernels().cross_entropy(call, losses);
  return apply_op({"cross_entropy", {logits}, options}, losses, [call](const Gradients& g) {
    const Tensor dlogits = reuse_or_allocate(call.logits, call.logits.shape(), g.type_needed(0));
    kernels().cross_entropy_backward(call, g.output(), {dlogits});
    g.add(0, dlogits);
  });
}

}  // namespace tapeformer
