#include <algorithm>

#include "autograd/ops/support.h"
#include "autograd/tape_internals.h"

namespace tapeformer {

std::vector<Var> recompute(const std::function<std::vector<Var>(const std::vector<Var>&)>& function,
                           std::vector<Var> inputs) {
  const int64_t before = differentiable_ops();
  std::vector<Tensor> outputs;
  {
    const NoTape no_tape;
    for (const Var& output : function(inputs)) outputs.push_back(output.value());
  }
  // This leaf stands for the parameters inside `function`, which may learn though no input does.
  Op op{"recompute", inputs};
  if (differentiable_ops() != before) op.inputs.push_back(Var::leaf(Tensor::empty({})));
  return apply_op(
      op, outputs,
      [function, inputs = std::move(inputs), operands = Precision::current()](const Gradients& g) {
        const Precision precision(operands);
        Tape tape;
        const std::vector<Var> again = function(inputs);
        if (std::ranges::none_of(again, &Var::needs_gradient)) return;
        // One op gathers the results, and hands each its gradient.
        tape.backward(apply_op({"results", again}, Tensor::zeros({}), [&](const Gradients& inner) {
          for (size_t i = 0; i < again.size(); ++i) {
            if (g.output(i)) inner.add(i, g.output(i));
          }
        }));
      });
}

}  // namespace tapeformer
