#include "train/engine/evaluation.h"

#include <fmt/format.h>

#include <cmath>

#include "train/io/progress.h"
#include "train/tasks/loss.h"

namespace tapeformer {
namespace {

// Calls visit(example, is last) on all of `data`, or on `most` examples spread evenly over it.
template <typename Visit>
void for_examples(const Dataset& data, int64_t most, const Visit& visit) {
  const int64_t count = std::min(most, data.size());
  const double spacing = static_cast<double>(data.size()) / static_cast<double>(count);
  for (int64_t i = 0; i < count; ++i) {
    visit(data.at(static_cast<int64_t>(static_cast<double>(i) * spacing)), i + 1 == count);
  }
}

template <typename Visit>
void for_targets(const Example& example, const Visit& visit) {
  for (const int32_t target : example.targets) {
    if (target != kNoTarget) visit(target);
  }
}

}  // namespace

// The batches are sized here, so the score cannot depend on how training cuts its own.
Score evaluate(const Transformer& model, const Dataset& data, const Tokenizer& tokenizer,
               int64_t most, const Ranks& ranks) {
  constexpr size_t kTokensPerBatch = 512;
  Score score;
  std::vector<Example> batch;
  int64_t done = 0;
  int64_t batches = 0;
  const Stopwatch watch;
  for_examples(data, most, [&](Example example, bool last) {
    for_targets(example, [&](int32_t target) {
      ++score.tokens;
      if (!tokenizer.is_special(target)) score.bytes += std::ssize(tokenizer.bytes_of(target));
    });
    const size_t length = std::max(example.tokens.size(), example.source.size());
    batch.push_back(std::move(example));
    ++done;
    if (!last && batch.size() * length < kTokensPerBatch) return;
    if (batches++ % ranks.count == ranks.index)
      score.nats += batch_loss(model, collate(batch)).item();
    batch.clear();
    if (watch.seconds() > 1) {
      show_status(fmt::format("evaluating {}/{}", done, std::min(most, data.size())));
    }
  });
  score.nats = ranks.sum(score.nats);
  return score;
}

double frequency_loss(const Dataset& training, const Dataset& validation, int64_t vocabulary) {
  constexpr int64_t kMostTokens = 8'000'000;
  const int64_t most = 1 + kMostTokens / std::ssize(training.at(0).tokens);
  std::vector<double> counts(vocabulary);
  double total = 0;
  for_examples(training, most, [&](const Example& example, bool) {
    for_targets(example, [&](int32_t target) {
      ++counts[target];
      ++total;
    });
  });
  // A token that training never has counts as seen once.
  std::vector<double> nats = counts;
  for (double& value : nats) value = std::log(std::max(1.0, total) / std::max(1.0, value));
  Score score;
  for_examples(validation, INT64_MAX, [&](const Example& example, bool) {
    for_targets(example, [&](int32_t target) {
      score.nats += nats[target];
      ++score.tokens;
    });
  });
  return score.loss();
}

}  // namespace tapeformer
