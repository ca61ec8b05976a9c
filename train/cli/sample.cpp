#include "train/cli/sampling.h"
#include "train/models/loading.h"

namespace tapeformer::cli {
namespace {

struct Sample {
  Positionals model;
  std::string prompt;
  Sampling sampling;

  Command describe() {
    return {"sample", "Continue a prompt", "runs/shakespeare-1 --prompt ROMEO: --tokens 200",
            model.as_model(sampling.after({{"--prompt", &prompt, "The text to continue"}}))};
  }

  int run() const {
    const Model writer(open_for_answers(model.path, model.overrides));
    // The prompt goes out with the first piece, so that a refused one prints nothing.
    std::string before = prompt + (writer.task().prompting().answers() ? "\n" : "");
    writer.sample(prompt, sampling.chosen(),
                  [&](const std::string& piece) { print(std::exchange(before, "") + piece); });
    print("\n");
    return 0;
  }
};

}  // namespace

Command sample_command() { return make_command<Sample>(); }

}  // namespace tapeformer::cli
