#include "train/models/speed.h"

#include <algorithm>
#include <cmath>

#include "nn/transformer.h"
#include "train/io/progress.h"
#include "train/models/compute.h"

namespace tapeformer {

// The fastest pass counts, since other work on the machine can only slow one down.
double training_speed(const Config& config) {
  constexpr int64_t kRows = 8, kLength = 128;
  const UseCompute in_use(choose_compute(config));
  Transformer model(
      {.layers = 2, .heads = 2, .width = 128, .context = kLength, .vocab_size = 1024});
  model.parameters().initialize(0);
  const Tensor ids = Tensor::zeros({kRows, kLength}, DType::kI32);
  const double seconds = std::min(0.3, 0.6 * config.train.minutes.value_or(1));
  double fastest = INFINITY;
  const Stopwatch in_all;
  for (int pass = 0; pass < 2 || in_all.seconds() < seconds; ++pass) {
    const Stopwatch watch;
    Tape tape;
    const Var loss = mean(cross_entropy(model({.tokens = {ids}}), ids));
    tape.backward(loss);
    loss.value().item();  // waits for the device
    model.parameters().clear_gradients();
    fastest = std::min(fastest, watch.seconds());
  }
  return 6 * model.cost().multiply_adds * kRows * kLength / fastest;
}

}  // namespace tapeformer
