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
  std::span<const Example> examples;

  // For a loss that ties the rows of a step together: all of them, of which `examples` are a part,
  // and what Task::joint_part gave for each. That is undefined if this batch is the whole step.
  std::span<const Example> step;
  Tensor joint;
};

// Pads the examples at their ends to one length.
Batch collate(std::span<const Example> examples);

// The positions that an encoder-decoder's encoder reads.
int64_t source_length(const Example& example);

// The parts, one after another.
Ids joined(std::initializer_list<Ids> parts);

int64_t count_targets(std::span<const Example> examples);

}  // namespace tapeformer
