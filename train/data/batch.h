#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "nn/transformer.h"
#include "train/data/example.h"

namespace tapeformer {

struct Step;

// A model that a loss only reads, such as a teacher. It runs with no tape, dropout or hooks.
struct ConstantModel {
  const Transformer* model = nullptr;
  bool without_adapters = false;
};

// Some examples, padded to one length: a micro-batch of a step, or a batch of an evaluation.
struct Batch {
  ModelInput input;
  Ids targets;  // [examples, length], kNoTarget on the padding
  std::span<const Example> examples;

  // In Task::loss, the whole step, of whose examples these are a part.
  const Step* step = nullptr;
  // In a task's methods, gives the run's model as it was before step 1. Unless only adapters learn,
  // the first call makes a second copy of the model.
  std::function<ConstantModel()> initial;
  // Likewise the model that a path under `objective` names, as in model_of("teacher"). It is loaded
  // once, and refused unless it has the run's tokens and can read the run's examples.
  std::function<ConstantModel(const std::string& key)> model_of;

  std::shared_ptr<const std::vector<Example>> storage;  // of `examples`, if they have no other

  // The batch of each example's others[index], with this one's hooks and dropout masks of its own.
  Batch other(size_t index) const;
};

// Pads the examples at their ends to one length. They must outlive the batch.
Batch collate(std::span<const Example> examples);

// `keys`, i32 [sequences, 2] or undefined, changed so that pass number `pass` over the same rows
// has dropout masks of its own. Pass 0 keeps them.
Tensor dropout_keys_of_pass(const Tensor& keys, int64_t pass);

// The positions that an encoder-decoder's encoder reads.
int64_t source_length(const Example& example);
// All the tokens that the model reads for a row: its own, its source's and its others'.
int64_t row_length(const Example& example);

// The parts, one after another.
Ids joined(std::initializer_list<Ids> parts);

// Those of `examples` themselves, and not of their others.
int64_t count_targets(std::span<const Example> examples);

}  // namespace tapeformer
