#include "train/cli/command.h"
#include "train/models/text_model.h"

namespace tapeformer::cli {
namespace {

struct Sample {
  Positionals model;
  std::string prompt;
  int64_t tokens = 500;
  SamplingOptions sampling{.temperature = 0.8};
  int64_t seed = 1;

  Command describe() {
    return {
        "sample", "Continue a prompt", "runs/shakespeare-1 --prompt ROMEO: --tokens 200",
        model.as_model({{"--prompt", &prompt, "The text to continue"},
                        {"--tokens", &tokens, "The most tokens to write"},
                        {"--temperature", &sampling.temperature, "Lower is safer; 0 is greedy"},
                        {"--top-k", &sampling.top_k, "Choose among this many tokens; 0 for all"},
                        {"--top-p", &sampling.top_p,
                         "Choose among the likeliest that reach this share", false, 0, 1},
                        {"--seed", &seed, "Another seed gives another sample"}})};
  }

  int run() const {
    const TextModel writer(StoredModel(model.path, model.overrides));
    // The prompt goes out with the first piece, so that a refused one prints nothing.
    std::string before = prompt + (writer.task().answers() ? "\n" : "");
    writer.sample(prompt, {tokens, sampling, static_cast<uint64_t>(seed)},
                  [&](const std::string& piece) { print(std::exchange(before, "") + piece); });
    print("\n");
    return 0;
  }
};

}  // namespace

Command sample_command() { return make_command<Sample>(); }

}  // namespace tapeformer::cli
