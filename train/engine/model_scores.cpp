#include "train/engine/model_scores.h"

#include <cmath>

#include "autograd/tape.h"
#include "core/check.h"
#include "train/data/toys.h"
#include "train/engine/evaluation.h"
#include "train/io/progress.h"
#include "train/tasks/metrics.h"

namespace tapeformer {
namespace {

Split validation_split(const StoredModel& source) {
  const DataConfig& data = source.config.data;
  if (data.path.empty())
    refuse("this model has no validation split. Give the text to score with --data");
  for (const Paths& paths : {data.path, data.validation_path}) {
    for (const std::filesystem::path& path : paths) {
      if (is_toy(path) || std::filesystem::exists(path)) continue;
      refuse(
          "{} has changed or moved since this model was trained. Give the text to score with "
          "--data",
          path.string());
    }
  }
  Corpus corpus = read_corpus(source.config);
  if (corpus.fingerprint() == source.data_fingerprint) return std::move(corpus.validation);
  refuse(
      "{} has changed or moved since this model was trained, or an earlier release of tapeformer "
      "trained it, and read or split the data in another way. Give the text to score with --data",
      data.path[0].string());
}

}  // namespace

ScoringData scoring_data(const Model& model, const Paths& files) {
  const StoredModel& source = model.stored();
  check_has_head(source);
  Config config = source.config;
  config.data = source.input;
  // A file's rows are read as far as `predict` and the exports read them. The validation split is
  // read as in training, to give the run's own scores.
  if (!files.empty() && !config.model.predicts_tokens())
    config.trained_context = config.row_limit();
  const UseCompute in_use(model.compute());
  const std::shared_ptr<const Task> task = make_task(config, source.text_tokenizer());
  if (!config.objective.base.empty() && task->setup().kind->base.empty()) {
    note(fmt::format("objective.kind: {} is not registered, so its base, {}, scores the model",
                     config.objective.kind.value_or(""), config.objective.base));
  }
  return {task, task->dataset(files.empty() ? validation_split(source) : open_data(files, config),
                              Need::kAnyTarget)};
}

OrderedJson evaluate_model(const Model& model, const Paths& files) {
  const Config& config = model.config();
  const UseCompute in_use(model.compute());
  const auto [task, data] = scoring_data(model, files);
  const Score score = evaluate(model.transformer(), *task, *data);

  OrderedJson result = {{"loss", score.loss.value()}};
  const char* unit = config.model.pooling == Pooling::kNone ? "words" : "rows";
  if (!task->setup().kind->base.empty() && score.loss_of.empty()) {
    unit = "rows";  // the loss is the objective's own
  } else if (config.model.predicts_tokens()) {
    result["perplexity"] = std::exp(score.loss.value());
    result[kBitsPerByte] = NAN;  // it keeps this place, and has no value if no target is text
    unit = "tokens";
  }
  result[unit] = std::llround(score.loss.count);
  for (const auto& [name, metric] : score.metrics) {
    if (!class_of_metric(name)) result[name] = metric.value();
  }
  // These are appended, as an insertion would search all the classes.
  for (const auto& [name, metric] : score.metrics) {
    if (class_of_metric(name))
      result.get_ref<OrderedJson::object_t&>().emplace_back(name, metric.value());
  }
  return result;
}

}  // namespace tapeformer
