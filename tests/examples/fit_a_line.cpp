// Autograd alone: finds the line through noisy points by gradient descent.

#include <cmath>
#include <cstdio>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/random.h"

int main() {
  using namespace tapeformer;
  Random random(1);
  const Var x(random.normal({200}));
  const Var y = 3 * x - 2 + Var(random.normal({200}, 0.1F));

  const Var slope = Var::leaf(Tensor::zeros({1}));
  const Var offset = Var::leaf(Tensor::zeros({1}));
  for (int step = 0; step < 100; ++step) {
    Tape tape;  // ops are recorded while this is in scope
    const Var error = slope * x + offset - y;
    tape.backward(mean(error * error));
    for (const Var& leaf : {slope, offset}) {
      leaf.value().mutable_floats()[0] -= 0.1F * leaf.gradient().item();
      leaf.clear_gradient();
    }
  }

  std::printf("y = %.2f x %+.2f\n", slope.value().item(), offset.value().item());
  return std::hypot(slope.value().item() - 3, offset.value().item() + 2) < 0.05 ? 0 : 1;
}
