#include <numbers>

#include "autograd/tape.h"
#include "train/cli/command.h"
#include "train/data/toys.h"
#include "train/engine/evaluation.h"
#include "train/io/json.h"
#include "train/models/stored_model.h"

namespace tapeformer::cli {
namespace {

Split validation_split(const StoredModel& stored) {
  const Paths& paths = stored.config().data.path;
  if (paths.empty())
    refuse("this model has no validation split. Give the text to score with --data");
  if (is_toy(paths[0]) || std::filesystem::exists(paths[0])) {
    Corpus corpus = read_corpus(stored.config());
    if (corpus.fingerprint() == stored.data_fingerprint()) return std::move(corpus.validation);
  }
  refuse("{} has changed or moved since this model was trained. Give the text to score with --data",
         paths[0].string());
}

struct Eval {
  Positionals model;
  std::optional<std::string> data, target;
  bool json = false;

  Command describe() {
    return {"eval", "Score a model on its validation split, or on a file",
            "runs/shakespeare-1 --data other.txt",
            model.as_model({{"--data", &data, "Score all of this file"},
                            {"--target", &target, "For pairs: the file aligned with --data"},
                            {"--json", &json, "Print JSON"}})};
  }

  int run() const {
    const StoredModel stored(model.path, model.overrides);
    Config config = stored.config();
    config.model.context = stored.training_context();
    config.data = stored.input_settings();
    if (target && !data) refuse("--target goes with --data");
    Paths files;
    for (const auto& file : {data, target}) {
      if (file) files.emplace_back(*file);
    }
    const Precision precision(prepare_device(config));
    const std::shared_ptr<const Task> task = make_task(config, stored.tokenizer());
    const auto dataset =
        task->dataset(data ? open_data(files, config) : validation_split(stored), Need::kAnyTarget);
    const Score score = evaluate(*stored.load(), *task, *dataset);
    OrderedJson result = {{"loss", score.loss.value()},
                          {"perplexity", std::exp(score.loss.value())},
                          {"bits_per_byte", score.loss.total / std::numbers::ln2 / score.bytes},
                          {"tokens", std::llround(score.loss.count)}};
    if (!config.model.predicts_tokens()) {
      result = {{"loss", score.loss.value()},
                {config.model.pooling == Pooling::kNone ? "words" : "rows",
                 std::llround(score.loss.count)}};
    }
    for (const auto& [name, metric] : score.metrics) result[name] = metric.value();
    print(format_result(result, json));
    return 0;
  }
};

}  // namespace

Command eval_command() { return make_command<Eval>(); }

}  // namespace tapeformer::cli
