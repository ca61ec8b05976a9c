#include "train/tasks/token_loss.h"

#include "autograd/tape.h"
#include "core/kernels.h"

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

// The sum of loss_of(chunk) over the chunks, each of which runs under a tape of its own.
Tensor sum_over_chunks(const ModelConfig& model, const Scored& scored,
                       const std::function<Var(const Scored&, Tape&)>& loss_of) {
  const int64_t rows = scored.targets.elements();
  const int64_t chunks = (rows - 1) / head_chunk_rows(model) + 1;
  Var total(Tensor::zeros({}));
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const int64_t begin = rows * chunk / chunks;
    const int64_t end = rows * (chunk + 1) / chunks;
    Tape tape;
    const Var hidden = chunks == 1 ? scored.hidden : slice(scored.hidden, 0, begin, end);
    total = total + Var(loss_of({hidden, scored.targets.view(begin, {end - begin})}, tape).value());
  }
  return total.value();
}

}  // namespace

// Each chunk passes over the head's matrix and its gradient once more, so chunks are not tiny.
int64_t head_chunk_rows(const ModelConfig& model) {
  constexpr int64_t kLogits = 4 << 20;
  return std::max<int64_t>(256, kLogits / model.vocab_size.value_or(1));
}

// Each chunk's backward pass frees its logits before the next are made, and stops at `cut`.
Var token_loss(const Transformer& model, const Batch& batch, const LossOptions& options) {
  const Scored scored = scored_positions(model, batch);
  const Var cut = scored.hidden.needs_gradient() ? Var::leaf(scored.hidden.value()) : scored.hidden;
  const Tensor total =
      sum_over_chunks(model.config(), {cut, scored.targets}, [&](const Scored& chunk, Tape& tape) {
        Var loss =
            sum(cross_entropy(model.head(chunk.hidden, batch.input.hooks), chunk.targets, options));
        if (loss.needs_gradient()) tape.backward(loss, Tensor::full({}, batch.weight));
        return loss;
      });
  return apply_op({"token_loss", {scored.hidden}}, total,
                  [gradient = cut.gradient()](const Gradients& g) { g.add(0, gradient); });
}

TokenPredictions predict_tokens(const Transformer& model, const Batch& batch) {
  const NoTape no_tape;
  TokenPredictions predicted;
  const Tensor total = sum_over_chunks(
      model.config(), scored_positions(model, batch), [&](const Scored& chunk, Tape&) {
        const NoTape none_for_the_chunk;
        const Var logits = model.head(chunk.hidden, batch.input.hooks);
        const Tensor best = Tensor::empty(chunk.targets.shape(), DType::kI32);
        kernels().argmax(logits.value(), best);
        predicted.likeliest.insert(predicted.likeliest.end(), best.ints().begin(),
                                   best.ints().end());
        return sum(cross_entropy(logits, chunk.targets));
      });
  predicted.nats = total.item();
  return predicted;
}

}  // namespace tapeformer
