#pragma once

#include "autograd/ops.h"
#include "core/kernels.h"

namespace tapeformer {

// Each includes those before it. The probabilities take memory in the square of the length.
enum class DetailLevel { kLargestScores, kEntropies, kProbabilities };

// What the attention op computes on the way and does not keep, from a second run of its kernel.
kernel::AttentionDetail attention_detail(const Var& queries, const Var& keys_values,
                                         const AttentionOptions& options, const Var& relative_bias,
                                         DetailLevel level);

// The same for the general op.
kernel::AttentionDetail attention_detail(const Var& queries, const Var& keys, const Var& values,
                                         const GeneralAttentionOptions& options, DetailLevel level);

}  // namespace tapeformer
