// A custom block, with attention and the FFN side by side as in GPT-J, and a hand-written training
// loop. The model learns to repeat the token that came before the current one.

#include <cstdio>

#include "autograd/tape.h"
#include "core/random.h"
#include "nn/sublayers.h"
#include "optim/optimizer.h"
#include "optim/schedule.h"

using namespace tapeformer;

class ParallelBlock : public Module {
 public:
  ParallelBlock(const Module& parent, std::string_view name, const ModelConfig& config)
      : Module(parent, name),
        norm_(*this, "norm", config),
        attention_(*this, "attention", config),
        ffn_(*this, "ffn", config) {}

  Var operator()(const Var& x, const Pass& pass) const {
    const Var h = norm_(x);
    return x + attention_(h, pass) + ffn_(h);
  }

 private:
  LayerNorm norm_;
  Attention attention_;
  FeedForward ffn_;
};

int main() {
  constexpr int64_t kVocabulary = 10, kBatch = 16, kLength = 8, kSteps = 200;
  const ModelConfig config{.heads = 2, .width = 32, .positions = Positions::kRope};
  Parameters parameters;
  const Module root(parameters);
  const Embedding tokens(root, "tokens", kVocabulary, config.width);
  const ParallelBlock block(root, "block", config);
  const Linear head(root, "head", config.width, kVocabulary);
  parameters.initialize(1);
  Optimizer optimizer(parameters, {.lr = 1e-2});

  Random random(1);
  float last_loss = 0;
  for (int64_t step = 1; step <= kSteps; ++step) {
    std::vector<int32_t> ids(kBatch * kLength), targets(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) {
      ids[i] = static_cast<int32_t>(random.below(kVocabulary));
      targets[i] = i % kLength == 0 ? kNoTarget : ids[i - 1];
    }

    Tape tape;
    const Var x = tokens(Tensor::from_ints({kBatch, kLength}, ids));
    const Var logits = head(block(x, {.mask = {.causal = true}}));
    const Var loss = mean(cross_entropy(logits, Tensor::from_ints({kBatch, kLength}, targets)));
    tape.backward(loss);
    optimizer.step(rate_factor({.warmup_steps = 20}, step, kSteps));

    last_loss = loss.value().item();
    if (step % 50 == 0) std::printf("step %d: loss %.3f\n", static_cast<int>(step), last_loss);
  }
  return last_loss < 0.1 ? 0 : 1;  // guessing would give 2
}
