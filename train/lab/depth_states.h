#pragma once

// The residual stream between one block and the next, and two ways to compare such states.

#include "nn/stack.h"
#include "train/tasks/loss.h"

namespace tapeformer {

// Runs one example, and shows `reader` the states of a stack, each as f32 [1, length, any width].
// State k is what block k is given, and the state after the last block has the count of blocks as
// its number. With several streams, it is all of them end to end. Under Attention Residuals, it is
// the mix of sources that the block's first sub-layer reads, or that the head does.
using StateReader = std::function<void(int64_t state, const Tensor& value)>;
void read_states(const Transformer& model, const Stack& stack, const Example& example,
                 const StateReader& reader);

// Over tokens: the angle between two states, as a share of 180 degrees.
RunningMean angular_distance(const Tensor& a, const Tensor& b);

// The states on either side of a block. Their difference is its update.
struct BlockStates {
  Tensor input, output;
};
// Over tokens: |changed update - usual update| / |usual update|.
RunningMean change_in_update(const BlockStates& usual, const BlockStates& changed);

}  // namespace tapeformer
