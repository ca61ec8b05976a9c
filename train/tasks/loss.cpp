#include "train/tasks/loss.h"

#include "autograd/tape.h"

namespace tapeformer {
namespace {

struct Scored {
  Var hidden;      // [targets, width]
  Tensor targets;  // i32 [targets]
};

Scored scored_positions(const Transformer& model, const Batch& batch) {
  const int64_t all = std::ssize(batch.targets);
  const Var hidden = reshape(model.hidden(batch.input), {all, model.config().width});
  Ids rows;
  Ids targets;
  for (int32_t row = 0; row < all; ++row) {
    if (batch.targets[row] == kNoTarget) continue;
    rows.push_back(row);
    targets.push_back(batch.targets[row]);
  }
  // With no target at all, the rows stay, so that every parameter still gets its gradient of zero.
  const int64_t kept = std::ssize(rows);
  if (kept == all || kept == 0) return {hidden, Tensor::from_ints({all}, batch.targets)};
  return {embedding(hidden, Tensor::from_ints({kept}, rows)), Tensor::from_ints({kept}, targets)};
}

// Runs the head and the loss on each chunk under a tape of its own, whose backward pass, if there
// is a weight, frees that chunk's logits before the next are made.
Tensor head_loss(const Transformer& model, const Scored& scored, const LossOptions& options,
                 std::optional<float> weight, const Hooks* hooks) {
  const int64_t rows = scored.targets.elements();
  const int64_t chunks = (rows - 1) / head_chunk_rows(model.config()) + 1;
  Var total(Tensor::zeros({}));
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const int64_t begin = rows * chunk / chunks;
    const int64_t end = rows * (chunk + 1) / chunks;
    std::optional<Tape> tape;
    if (weight) tape.emplace();
    const Var hidden = chunks == 1 ? scored.hidden : slice(scored.hidden, 0, begin, end);
    const Var loss = sum(cross_entropy(model.head(hidden, hooks),
                                       scored.targets.view(begin, {end - begin}), options));
    if (weight && loss.needs_gradient()) tape->backward(loss, Tensor::full({}, *weight));
    total = total + Var(loss.value());
  }
  return total.value();
}

}  // namespace

// Each chunk passes over the head's matrix and its gradient once more, so chunks are not tiny.
int64_t head_chunk_rows(const ModelConfig& model) {
  constexpr int64_t kLogits = 4 << 20;
  return std::max<int64_t>(256, kLogits / model.vocab_size.value_or(1));
}

Tensor batch_loss(const Transformer& model, const Batch& batch) {
  const NoTape no_tape;
  return head_loss(model, scored_positions(model, batch), {}, std::nullopt, batch.input.hooks);
}

Tensor backpropagate(const Transformer& model, const Batch& batch, const LossOptions& options,
                     float weight) {
  Tape tape;
  const Scored scored = scored_positions(model, batch);
  const bool learns = scored.hidden.needs_gradient();  // or all below the head is frozen
  const Var cut = learns ? Var::leaf(scored.hidden.value()) : scored.hidden;
  Tensor loss = head_loss(model, {cut, scored.targets}, options, weight, batch.input.hooks);
  if (learns) tape.backward(scored.hidden, cut.gradient());
  return loss;
}

}  // namespace tapeformer
