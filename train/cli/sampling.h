#pragma once

#include "train/cli/command.h"
#include "train/models/model.h"

namespace tapeformer::cli {

// The options of a command that samples text.
struct Sampling {
  int64_t tokens = 500;
  SamplingOptions options{.temperature = 0.8};
  int64_t seed = 1;

  std::vector<Option> after(std::vector<Option> first) {
    first.insert(first.end(),
                 {{"--tokens", &tokens, "The most tokens to write"},
                  {"--temperature", &options.temperature, "Lower is safer; 0 is greedy"},
                  {"--top-k", &options.top_k, "Choose among this many tokens; 0 for all"},
                  {"--top-p", &options.top_p, "Choose among the likeliest that reach this share",
                   false, 0, 1},
                  {"--seed", &seed, "Another seed gives another sample"}});
    return first;
  }
  Model::Sampling chosen() const { return {tokens, options, static_cast<uint64_t>(seed)}; }
};

}  // namespace tapeformer::cli
