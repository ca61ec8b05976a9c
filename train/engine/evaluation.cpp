#include "train/engine/evaluation.h"

#include <fmt/format.h>

#include <algorithm>
#include <numbers>

#include "train/io/progress.h"

namespace tapeformer {

// The batches are sized here, so the score cannot depend on how training cuts its own.
Score evaluate(const Transformer& model, const Task& task, const Dataset& data,
               const EvaluationOptions& options) {
  constexpr size_t kTokensPerBatch = 512;
  const Ranks& ranks = options.ranks;
  const int64_t count = std::min(options.most, data.size());
  Score score = task.score(model, {});
  std::vector<Example> batch;
  const Stopwatch watch;
  for (int64_t done = 0, batches = 0; done < count;) {
    const Example& example = batch.emplace_back(data.spread(done++, count));
    const size_t length = std::max<size_t>(example.tokens.size(), source_length(example));
    const bool is_full = task.scored_together() > 0 ? std::ssize(batch) == task.scored_together()
                                                    : batch.size() * length >= kTokensPerBatch;
    if (done < count && !is_full) continue;
    if (batches % ranks.count == 0 && ranks.largest(stop_requests()) > options.stops_so_far)
      throw Stopped();
    if (batches++ % ranks.count == ranks.index) {
      const Score part = task.score(model, batch, options.hooks);
      score.loss += part.loss;
      if (!part.outcomes.empty()) {
        score.outcomes.resize(count);
        std::ranges::copy(part.outcomes, score.outcomes.begin() + done - std::ssize(batch));
      }
      score.bytes += part.bytes;
      for (const auto& [name, metric] : part.metrics) score.metrics[name] += metric;
    }
    batch.clear();
    if (watch.seconds() > 1) show_status(fmt::format("evaluating {}/{}", done, count));
  }
  const auto over_ranks = [&](RunningMean& own) {
    own = {ranks.sum(own.total), ranks.sum(own.count)};
  };
  over_ranks(score.loss);
  for (auto& entry : score.metrics) over_ranks(entry.second);
  score.bytes = ranks.sum(score.bytes);
  if (ranks.largest(score.outcomes.empty() ? 0 : 1) != 0) {
    score.outcomes.resize(count);
    ranks.sum({&score.outcomes[0].wanted, count * sizeof(RowResult) / sizeof(float)});
  }
  if (score.bytes > 0)
    score.metrics[kBitsPerByte] = {score.loss.total / std::numbers::ln2, score.bytes};
  task.finalize_metrics(score);
  return score;
}

}  // namespace tapeformer
