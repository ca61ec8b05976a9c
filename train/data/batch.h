#pragma once

#include <span>

#include "nn/transformer.h"
#include "train/data/example.h"
#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

struct Batch {
  ModelInput input;
  Ids targets;       // [examples, length], kNoTarget on the padding
  float weight = 1;  // of its summed loss, in the objective that the step descends
};

// Pads the examples at their ends to one length.
Batch collate(std::span<const Example> examples);

// The parts, one after another.
Ids joined(std::initializer_list<Ids> parts);

int64_t count_targets(std::span<const Example> examples);

}  // namespace tapeformer
