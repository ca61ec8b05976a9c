#include <numbers>

#include "autograd/tape.h"
#include "train/cli/command.h"
#include "train/evaluation.h"
#include "train/json.h"
#include "train/stored_model.h"

namespace tapeformer::cli {
namespace {

struct Eval {
  Target model;
  std::optional<std::string> data, target;
  bool json = false;

  Command describe() {
    return {
        "eval", "Score a model on its validation split, or on a file",
        "runs/shakespeare-1 --data other.txt",
        model.as_model({{"--data", &data, "Score all of this file, in the model's data.encoding"},
                        {"--target", &target, "For pairs: the file aligned with --data"},
                        {"--json", &json, "Print JSON"}})};
  }

  int run() const {
    const StoredModel stored(model.path, model.overrides);
    const Config& config = stored.config();
    if (!data && (target || config.data.path.empty())) refuse("give the text to score with --data");
    Paths files;
    for (const auto& file : {data, target}) {
      if (file) files.emplace_back(*file);
    }
    const auto dataset =
        make_dataset(data ? read_texts(files, config) : read_corpus(config).validation, config,
                     stored.tokenizer(), Need::kAnyTarget);
    const Precision precision(prepare_device(config));
    const Score score = evaluate(*stored.load(), *dataset, stored.tokenizer());
    const double bits = score.nats / std::numbers::ln2 / static_cast<double>(score.bytes);
    const OrderedJson result = {{"loss", score.loss()},
                                {"perplexity", std::exp(score.loss())},
                                {"bits_per_byte", bits},
                                {"tokens", score.tokens}};
    print(format_result(result, json));
    return 0;
  }
};

}  // namespace

Command eval_command() { return make_command<Eval>(); }

}  // namespace tapeformer::cli
