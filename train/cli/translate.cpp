#include <algorithm>

#include "train/cli/command.h"
#include "train/config/config_file.h"
#include "train/models/prediction.h"

namespace tapeformer::cli {
namespace {

struct Translate {
  Positionals model;
  std::string input;
  int64_t beam = 4;

  Command describe() {
    return {"translate", "Print a line for each source in a file, with a model trained on pairs",
            "runs/translate-1 --input test.en > test.de",
            model.as_model(
                {{"--input", &input, "A source on each line, or rows like those of training", true},
                 {"--beam", &beam, "Hypotheses kept; 1 is greedy", false, 1, 256}})};
  }

  int run() const {
    const Model loaded(open_for_answers(model.path, model.overrides));
    const auto print_line = [](const OrderedJson& result) {
      std::string line = result["answer"];
      std::ranges::replace_if(
          line, [](char c) { return c == '\n' || c == '\r'; }, ' ');
      print(line + "\n");
    };
    Predictor(loaded, {.use = Use::kTranslate, .beams = beam})
        .run(input, loaded.stored().input, print_line);
    return 0;
  }
};

}  // namespace

Command translate_command() { return make_command<Translate>(); }

}  // namespace tapeformer::cli
