#include "autograd/ops/support.h"

namespace tapeformer {

std::vector<Var> recompute(const std::function<std::vector<Var>(const std::vector<Var>&)>& function,
                           std::vector<Var> inputs) {
  std::vector<Tensor> outputs;
  {
    const NoTape no_tape;
    for (const Var& output : function(inputs)) outputs.push_back(output.value());
  }
  // The parameters inside `function` need their gradients even where the inputs are constants.
  for (Var& input : inputs) {
    if (!input.needs_gradient()) input = Var::leaf(input.value());
  }
  return apply_op(
      {"recompute", inputs}, outputs,
      [function, inputs, operands = Precision::operands()](const Gradients& g) {
        const Precision precision(operands);
        Tape tape;
        const std::vector<Var> again = function(inputs);
        // One op gathers the results, and hands each its gradient.
        tape.backward(apply_op({"results", again}, Tensor::zeros({}), [&](const Gradients& inner) {
          for (size_t i = 0; i < again.size(); ++i) {
            if (g.output(i)) inner.add(i, g.output(i));
          }
        }));
      });
}

}  // namespace tapeformer
