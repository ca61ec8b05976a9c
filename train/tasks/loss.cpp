#include "train/tasks/loss.h"

#include <array>
#include <numeric>

#include "autograd/ops/added_loss.h"
#include "core/backend.h"
#include "core/check.h"
#include "core/kernels.h"
#include "nn/own_keys.h"

namespace tapeformer {
namespace {

// Runs `work` with no tape, and without the model's adapters if it asks for that.
template <typename Work>
Var as_constant(const ConstantModel& constant, const Work& work) {
  const NoTape no_tape;
  std::optional<NoAdapters> plain;
  if (constant.without_adapters) plain.emplace();
  return Var(work(*constant.model).value());
}

// Only what the model reads: no dropout, hooks or auxiliary losses.
ModelInput plain_input(const ModelInput& input) { return {input.tokens, input.source}; }

void add_means(Means& sums, const Means& more) {
  for (const auto& [name, mean] : more) sums[name] += mean;
}

// A loss that was added for each chunk would count more often the more chunks there are.
void refuse_added_loss(const Var& /*loss*/, float /*weight*/) {
  refuse(
      "add_loss does not work on logits that come a chunk at a time, as in token_loss. Add the "
      "term to each target's loss, and return that from token_loss");
}

Var logits_of_chunk(const Transformer& model, const Var& hidden, const Hooks* hooks,
                    int64_t chunks) {
  std::optional<AddedLossScope> in_hooks;
  if (chunks > 1) in_hooks.emplace(refuse_added_loss);
  return model.head(hidden, hooks);
}

}  // namespace

// A metric is logged under its own name, and under val_ and train_ before that.
void check_metric_names(const Means& metrics) {
  constexpr std::array kTaken = {"step",           "loss",          "lr",
                                 "grad_norm",      "tokens_per_s",  "balance_loss",
                                 "auxiliary_loss", "bits_per_byte", kObjectiveMetric};
  for (const auto& [name, mean] : metrics) {
    if (is_own_key_name(name) && std::ranges::count(kTaken, name) == 0 &&
        !name.starts_with("val_") && !name.starts_with("train_") && !name.ends_with("val_loss"))
      continue;
    refuse(
        "a metric cannot be called '{}'. Give it a name in lower case, with digits and _ if you "
        "like, that metrics.jsonl does not use",
        name);
  }
}

// The positions of a batch that have a target, cut into chunks. Copies share their work.
class ScoredPositions {
 public:
  ScoredPositions(const Transformer& model, const Batch& batch)
      : model_(&model),
        input_(batch.input),
        examples_(batch.examples),
        storage_(batch.storage),
        all_(std::ssize(batch.targets)) {
    if (!input_.tokens.ids || all_ != input_.tokens.ids.elements())
      refuse("a batch needs one target for each of its tokens");
    if (model.config().pooling != Pooling::kNone) {
      refuse(
          "this model gives one result for each text, so token_loss and log_probs do not apply. "
          "Define `loss`, and call the model on the batch. A classifier gives [batch, labels], and "
          "each row's class is its first target, as in batch.targets[:, 0]");
    }
    Ids targets;
    for (int32_t place = 0; place < all_; ++place) {
      if (batch.targets[place] == kNoTarget) continue;
      places_.push_back(place);
      targets.push_back(batch.targets[place]);
    }
    // With no target at all, the rows stay, so that every parameter still gets its gradient of
    // zero.
    if (places_.empty()) targets = batch.targets;
    targets_ = Tensor::from_ints({std::ssize(targets)}, targets);
    chunks_ = (std::ssize(targets) - 1) / head_chunk_rows(model.config()) + 1;
    hidden_ = select(model.hidden(input_));
  }

  // Each chunk's backward pass frees its logits before the next are made, and stops at `cut`.
  Loss fused(const TokenLoss& loss) const {
    return Loss(Loss::Deferred([self = *this, loss](std::optional<float> weight, Means& metrics) {
      const Var& hidden = self.hidden_;
      const Var cut = hidden.needs_gradient() ? Var::leaf(hidden.value()) : hidden;
      Var total(Tensor::zeros({}));
      for (int64_t i = 0; i < self.chunks_; ++i) {
        Tape tape;
        std::optional<NoTape> no_tape;
        if (!weight) no_tape.emplace();
        const Var part = sum(self.losses(loss, self.logits(cut, i), i, metrics));
        if (part.needs_gradient()) tape.backward(part, Tensor::full({}, *weight));
        total = total + Var(part.value());
      }
      return apply_op({"token_loss", {hidden}}, total.value(),
                      [gradient = cut.gradient()](const Gradients& g) {
                        if (!gradient) refuse("the loss of a token must depend on its logits");
                        g.add(0, gradient);
                      });
    }));
  }

  TokenPredictions predictions(const TokenLoss& own) const {
    TokenPredictions predicted;
    Var total(Tensor::zeros({}));
    for (int64_t i = 0; i < chunks_; ++i) {
      const Var chunk = logits(hidden_, i);
      const Tensor best = Tensor::empty(targets_of(i).shape(), DType::kI32);
      kernels().argmax(chunk.value(), best);
      predicted.likeliest.insert(predicted.likeliest.end(), best.ints().begin(), best.ints().end());
      total = total + sum(cross_entropy(chunk, targets_of(i)));
      if (!own || places_.empty()) continue;
      const RunningMean mean = mean_of(losses(own, chunk, i, predicted.metrics));
      predicted.metrics[kObjectiveMetric] += mean;
    }
    predicted.nats = total.value().item();
    return predicted;
  }

  Var log_probs() const {
    std::vector<Var> parts = {Var(Tensor::zeros({1}))};  // what a position with no target gets
    for (int64_t i = 0; i < chunks_; ++i) {
      const auto chunk = [model = model_, hooks = input_.hooks, chunks = chunks_,
                          targets = targets_of(i)](const std::vector<Var>& hidden) {
        return std::vector{
            -cross_entropy(logits_of_chunk(*model, hidden[0], hooks, chunks), targets)};
      };
      const std::vector<Var> hidden = {part_of(hidden_, i)};
      parts.push_back((chunks_ == 1 ? chunk(hidden) : recompute(chunk, hidden))[0]);
    }
    Ids sources(all_);
    for (int32_t i = 0; i < std::ssize(places_); ++i) sources[places_[i]] = i + 1;
    const Var column = reshape(concat(parts, 0), {targets_.elements() + 1, 1});
    return reshape(embedding(column, Tensor::from_ints({all_}, sources)),
                   input_.tokens.ids.shape());
  }

 private:
  // From [examples, length, width] to [targets, width].
  Var select(const Var& hidden) const {
    Var rows = reshape(hidden, {all_, hidden.shape()[2]});
    if (targets_.elements() == all_) return rows;
    return embedding(rows, Tensor::from_ints({std::ssize(places_)}, places_));
  }

  int64_t start_of(int64_t chunk) const { return targets_.elements() * chunk / chunks_; }
  Tensor targets_of(int64_t chunk) const {
    return targets_.view(start_of(chunk), {start_of(chunk + 1) - start_of(chunk)});
  }
  Var part_of(const Var& hidden, int64_t chunk) const {
    return chunks_ == 1 ? hidden : slice(hidden, 0, start_of(chunk), start_of(chunk + 1));
  }
  Var logits(const Var& hidden, int64_t chunk) const {
    return logits_of_chunk(*model_, part_of(hidden, chunk), input_.hooks, chunks_);
  }

  Var logits_of_other(const ConstantModel& other, int64_t chunk) const {
    if (other.model->config().vocab_size != model_->config().vocab_size) {
      refuse("the other model has {} tokens, and this one {}. Give both the same tokenizer",
             other.model->config().vocab_size.value_or(0), model_->config().vocab_size.value_or(0));
    }
    return as_constant(other, [&](const Transformer& model) {
      Var& hidden = (*others_)[{other.model, other.without_adapters}];
      if (!hidden) hidden = select(model.hidden(plain_input(input_)));
      return model.head(part_of(hidden, chunk));
    });
  }

  Var values_of(const std::string& name, int64_t chunk) const {
    std::vector<float> values;
    for (int64_t i = start_of(chunk); i < start_of(chunk + 1); ++i) {
      const int64_t row = places_[i] / input_.tokens.ids.shape()[1];
      if (row >= std::ssize(examples_) || !examples_[row].values.contains(name))
        refuse("the loss reads the value '{}', which an example does not have", name);
      values.push_back(static_cast<float>(examples_[row].value(name)));
    }
    return Var(Tensor::from_floats({std::ssize(values)}, values));
  }

  Var losses(const TokenLoss& loss, const Var& logits, int64_t chunk, Means& metrics) const {
    const Tensor targets = targets_of(chunk);
    if (places_.empty()) return cross_entropy(logits, targets);
    const auto of_other = [&](const ConstantModel& other) { return logits_of_other(other, chunk); };
    const auto value = [&](const std::string& name) { return values_of(name, chunk); };
    const AddedLossScope added(refuse_added_loss);
    Var result = loss(logits, {targets, of_other, metrics, value});
    if (!result || result.shape() != targets.shape()) {
      refuse("token_loss must give one loss for each target, of {}, but gave {}", targets.shape(),
             result ? result.shape().str() : "nothing");
    }
    return result;
  }

  const Transformer* model_;
  ModelInput input_;
  std::span<const Example> examples_;
  std::shared_ptr<const std::vector<Example>> storage_;  // of those, if they have no other
  int64_t all_, chunks_ = 1;
  Ids places_;      // among all the batch's positions
  Tensor targets_;  // i32 [targets]
  Var hidden_;      // [targets, width]
  // The hidden states of the other models that chunks have asked for.
  std::shared_ptr<std::map<std::pair<const Transformer*, bool>, Var>> others_ =
      std::make_shared<std::map<std::pair<const Transformer*, bool>, Var>>();
};

RunningMean mean_of(const Var& values) {
  const std::vector<float> all = values.value().to_vector();
  return {std::accumulate(all.begin(), all.end(), 0.0), static_cast<double>(all.size())};
}

Loss::Loss(const Var& losses, Means metrics)
    : finish_([total = losses.shape().rank() == 0 ? losses : sum(losses), own = std::move(metrics)](
                  std::optional<float> /*weight*/, Means& all) {
        add_means(all, own);
        return total;
      }) {}

Loss::Result Loss::backward(Tape& tape, float weight) const {
  Result result;
  const Var total = cast(finish_(weight, result.metrics), DType::kF32);
  check_metric_names(result.metrics);
  if (total.needs_gradient()) tape.backward(total, Tensor::full({}, weight));
  result.sum = total.value();
  return result;
}

Loss::Result Loss::value() const {
  const NoTape no_tape;
  Result result;
  result.sum = cast(finish_(std::nullopt, result.metrics), DType::kF32).value();
  check_metric_names(result.metrics);
  return result;
}

Loss operator+(const Loss& a, const Loss& b) {
  return Loss(Loss::Deferred([a, b](std::optional<float> weight, Means& metrics) {
    const Var first = a.finish_(weight, metrics);
    return first + b.finish_(weight, metrics);
  }));
}

Loss operator*(const Loss& loss, float scale) {
  return Loss(Loss::Deferred([loss, scale](std::optional<float> weight, Means& metrics) {
    if (weight) *weight *= scale;
    return loss.finish_(weight, metrics) * scale;
  }));
}

// Each chunk passes over the head's matrix and its gradient once more, so chunks are not tiny.
int64_t head_chunk_rows(const ModelConfig& model) {
  return std::max<int64_t>(256, backend().logits_at_once() / model.vocab_size.value_or(1));
}

Var log_probs(const Transformer& model, const Batch& batch) {
  return ScoredPositions(model, batch).log_probs();
}

Var log_probs(const ConstantModel& model, const Batch& batch) {
  return as_constant(model, [&](const Transformer& own) {
    return log_probs(own, {plain_input(batch.input), batch.targets});
  });
}

Var constant_logits(const ConstantModel& model, const Batch& batch) {
  return as_constant(model, [&](const Transformer& own) { return own(plain_input(batch.input)); });
}

Loss token_loss(const Transformer& model, const Batch& batch, const TokenLoss& loss) {
  return ScoredPositions(model, batch).fused(loss);
}

Loss token_loss(const Transformer& model, const Batch& batch, const LossOptions& options) {
  return token_loss(model, batch, [options](const Var& logits, const Chunk& chunk) {
    return cross_entropy(logits, chunk.targets, options);
  });
}

TokenPredictions predict_tokens(const Transformer& model, const Batch& batch,
                                const TokenLoss& own) {
  const NoTape no_tape;
  return ScoredPositions(model, batch).predictions(own);
}

}  // namespace tapeformer
