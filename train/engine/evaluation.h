#pragma once

#include "train/data/dataset.h"
#include "train/engine/ranks.h"

namespace tapeformer {

struct Score {
  double nats = 0;  // plain cross-entropy, summed
  int64_t tokens = 0;
  int64_t bytes = 0;  // of text that those tokens stand for

  double loss() const { return nats / static_cast<double>(std::max<int64_t>(1, tokens)); }
};

// Scores all of `data`, or `most` examples spread evenly over it, in the current Precision.
// The ranks take the batches in turn.
Score evaluate(const Transformer& model, const Dataset& data, const Tokenizer& tokenizer,
               int64_t most = INT64_MAX, const Ranks& ranks = {});

// The loss of predicting the validation targets by how often each is a target in training. A model
// that does no better has learnt nothing from context. Of a large training split, it counts 8
// million tokens, spread evenly.
double frequency_loss(const Dataset& training, const Dataset& validation, int64_t vocabulary);

}  // namespace tapeformer
