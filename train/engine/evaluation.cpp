#include "train/engine/evaluation.h"

#include <fmt/format.h>

#include <algorithm>
#include <numbers>

#include "autograd/tape.h"
#include "core/check.h"
#include "train/data/mixture.h"
#include "train/engine/initial_model.h"
#include "train/io/progress.h"
#include "train/io/text.h"

namespace tapeformer {

// Each rank writes its names into its own part of one buffer, so the buffer's sum has them all.
void sum_over_ranks(Means& metrics, const Ranks& ranks) {
  if (ranks.count == 1) return;
  std::string own;
  for (const auto& entry : metrics) own += entry.first + '\n';
  const int each = ranks.largest(static_cast<int>(own.size()));
  if (each == 0) return;
  std::vector<float> letters(static_cast<size_t>(each) * ranks.count);
  std::ranges::copy(own, letters.begin() + static_cast<int64_t>(each) * ranks.index);
  ranks.sum(letters);
  std::erase(letters, 0);
  for (const std::string& name : split_lines(std::string(letters.begin(), letters.end())))
    metrics.try_emplace(name);
  for (auto& [name, mean] : metrics) mean = {ranks.sum(mean.total), ranks.sum(mean.count)};
}

// The batches are sized here, so the score cannot depend on how training cuts its own.
static Score sum_of_batches(const Transformer& model, const Task& task, const Dataset& data,
                            const EvaluationOptions& options) {
  constexpr size_t kTokensPerBatch = 512;
  const Ranks& ranks = options.ranks;
  const int64_t count = std::min(options.most, data.size());
  const int64_t together = task.setup().kind->scored_together;
  const NoTape no_tape;
  Score score{.examples = count};
  std::vector<Example> batch;
  const Stopwatch watch;
  for (int64_t done = 0, batches = 0; done < count;) {
    const Example& example = batch.emplace_back(data.spread(done++, count));
    const size_t length = std::max<size_t>(example.tokens.size(), source_length(example));
    const bool is_full =
        together > 0 ? std::ssize(batch) == together : batch.size() * length >= kTokensPerBatch;
    if (done < count && !is_full) continue;
    if (batches % ranks.count == 0 && ranks.largest(stop_requests()) > options.stops_so_far)
      throw Stopped();
    if (batches++ % ranks.count == ranks.index) {
      const Score part = task.score(model, batch_for(task, model, batch, options.hooks));
      score.loss_of = part.loss_of;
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
  score.loss = {ranks.sum(score.loss.total), ranks.sum(score.loss.count)};
  sum_over_ranks(score.metrics, ranks);
  ranks.broadcast(score.loss_of);  // the leader has the first batch
  score.bytes = ranks.sum(score.bytes);
  if (ranks.largest(score.outcomes.empty() ? 0 : 1) != 0) {
    score.outcomes.resize(count);
    ranks.sum({&score.outcomes[0].wanted, count * sizeof(RowResult) / sizeof(float)});
  }
  return score;
}

static RunningMean bits_per_byte_of(const Score& score) {
  return {score.loss.total / std::numbers::ln2, score.bytes};
}

// Each source's sums are scaled as if it had its share of all the targets.
static Score sum_of_sources(const Transformer& model, const Task& task, const Dataset& data,
                            EvaluationOptions options) {
  const std::span<const Mixture::Part> parts = Mixture::parts_of(data);
  if (options.most < data.size()) options.most = (options.most - 1) / std::ssize(parts) + 1;
  std::vector<Score> scores;
  Score sum;
  for (const Mixture::Part& part : parts)
    sum.loss.count +=
        scores.emplace_back(sum_of_batches(model, task, *part.data, options)).loss.count;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Score& own = scores[i];
    sum.metrics[std::string(kLossOfSource) + parts[i].name] = own.loss;
    if (own.bytes > 0)
      sum.metrics[fmt::format("{}/{}", kBitsPerByte, parts[i].name)] = bits_per_byte_of(own);
    sum.examples += own.examples;
    sum.loss_of = own.loss_of;
    if (parts[i].share == 0) continue;
    const double scale = parts[i].share * sum.loss.count / std::max(1.0, own.loss.count);
    sum.loss.total += scale * own.loss.total;
    sum.bytes += scale * own.bytes;
    for (const auto& [name, mean] : own.metrics)
      sum.metrics[name] += {scale * mean.total, scale * mean.count};
    sum.outcomes.insert(sum.outcomes.end(), own.outcomes.begin(), own.outcomes.end());
  }
  return sum;
}

Score evaluate(const Transformer& model, const Task& task, const Dataset& data,
               const EvaluationOptions& options) {
  Score score = Mixture::parts_of(data).empty() ? sum_of_batches(model, task, data, options)
                                                : sum_of_sources(model, task, data, options);
  if (score.bytes > 0) score.metrics[kBitsPerByte] = bits_per_byte_of(score);
  if (options.most >= data.size() && options.hooks == nullptr &&
      score.loss_of == task.setup().kind->base)
    task.predicting().score_together(model, data, score);
  task.finalize_metrics(score);
  if (!score.main_metric.empty() && !score.metrics.contains(score.main_metric)) {
    refuse("the main metric of objective.kind: {} is '{}', but it gives no metric of that name",
           task.setup().kind->name, score.main_metric);
  }
  return score;
}

}  // namespace tapeformer
