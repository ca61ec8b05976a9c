#pragma once

#include "train/engine/ranks.h"
#include "train/tasks/kinds.h"

namespace tapeformer {

// The metric of any model that predicts text: its loss for each byte of that text, and not for each
// token. So it compares models whose tokenizers differ.
constexpr const char* kBitsPerByte = "bits_per_byte";

// Under data.weights, each source also has the metrics "loss/NAME" and "bits_per_byte/NAME".
constexpr std::string_view kLossOfSource = "loss/";

struct EvaluationOptions {
  int64_t most = INT64_MAX;  // examples, spread evenly over the data
  Ranks ranks;               // they take the batches in turn
  const Hooks* hooks = nullptr;
  int stops_so_far = 0;  // one more request to stop makes it throw Stopped, on every rank
};

// Adds up each metric over the ranks, some of which may lack it.
void sum_over_ranks(Means& metrics, const Ranks& ranks);

// Scores `data` in the current Precision. The sources of a Mixture share the examples equally, and
// count in the score by their shares of training.
Score evaluate(const Transformer& model, const Task& task, const Dataset& data,
               const EvaluationOptions& options = {});

}  // namespace tapeformer
