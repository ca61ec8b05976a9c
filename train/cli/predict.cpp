#include "train/cli/command.h"
#include "train/config/config_file.h"
#include "train/models/prediction.h"

namespace tapeformer::cli {
namespace {

struct Predict {
  Positionals model;
  std::string input;
  int64_t tokens = 256;

  Command describe() {
    return {"predict", "Print a JSON line for each row: its label, score, entities or answer",
            "runs/classify-1 --input tickets.csv > labels.jsonl",
            model.as_model(
                {{"--input", &input, "Rows like those of training, or a text on each line", true},
                 {"--tokens", &tokens, "The most tokens in a chat model's answer", false, 1}})};
  }

  int run() const {
    const Model loaded(open_for_answers(model.path, model.overrides));
    Predictor(loaded, {.tokens = tokens})
        .run(input, loaded.stored().input,
             [](const OrderedJson& result) { print(result.dump() + "\n"); });
    return 0;
  }
};

}  // namespace

Command predict_command() { return make_command<Predict>(); }

}  // namespace tapeformer::cli
