#include "autograd/ops/support.h"

namespace tapeformer {

Var recompute(const std::function<Var(const Var&)>& function, const Var& x) {
  Tensor y;
  {
    const NoTape no_tape;
    y = function(x).value();
  }
  // The parameters inside `function` need their gradients even where x is a constant.
  const Var input = x.needs_gradient() ? x : Var::leaf(x.value());
  return apply_op({"recompute", {input}}, y,
                  [function, input, operands = Precision::operands()](const Gradients& g) {
                    const Precision precision(operands);
                    Tape tape;
                    tape.backward(function(input), g.output());
                  });
}

}  // namespace tapeformer
