#pragma once

// How likely a decoder finds each of some continuations of a context.

#include <span>
#include <vector>

#include "nn/transformer.h"
#include "train/data/example.h"

namespace tapeformer {

struct Alternatives {
  Ids context;  // at least one token
  std::vector<Ids> continuations;
};

struct Likelihood {
  double log_probability = 0;  // summed over the continuation's tokens, in nats
  bool is_greedy = true;       // each of those tokens is the model's likeliest
};

// [items][continuations]. Where a context and its continuation do not fit the model, the context
// loses its start. A continuation that does not fit by itself is scored in windows that overlap by
// half. Equal continuations of one context get exactly equal results.
std::vector<std::vector<Likelihood>> likelihoods(const Transformer& model,
                                                 std::span<const Alternatives> items);

}  // namespace tapeformer
