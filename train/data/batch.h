#pragma once

#include <span>

#include "nn/transformer.h"
#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

// One sequence for the model, and what it should predict.
struct Example {
  Ids tokens;
  Ids targets;  // one for each token; kNoTarget where nothing is scored
  Ids source;   // what an encoder-decoder's encoder reads
  int32_t prefix = 0;
  Ids positions, span_positions;  // GLM's, or empty
};

struct Batch {
  ModelInput input;
  Ids targets;  // [examples, length], kNoTarget on the padding
};

// Pads the examples at their ends to one length.
Batch collate(std::span<const Example> examples);

int64_t count_targets(std::span<const Example> examples);

}  // namespace tapeformer
