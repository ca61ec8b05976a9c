// The loss of a model of tokens that ignores its input, and knows only what targets tend to be.
#pragma once

#include "train/data/dataset.h"

namespace tapeformer {

struct UnigramOptions {
  int64_t vocabulary = 0;
  // It also knows each target's place in its answer. So where every answer is one token long, the
  // end token after it costs nothing.
  bool by_place = false;
  Ids sentinels;  // these come in a fixed order, so they count as one token
};

// It learns from up to 8 million tokens of `training`, and is scored on up to `most` examples.
double unigram_loss(const UnigramOptions& options, const Dataset& training,
                    const Dataset& validation, int64_t most);

}  // namespace tapeformer
