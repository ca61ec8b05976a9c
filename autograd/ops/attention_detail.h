#pragma once

#include "autograd/ops.h"
#include "core/kernels.h"

namespace tapeformer {

// What the attention op computes on the way and does not keep, from a second run of its kernel.
// The probabilities take memory in the square of the length, so they are made only if asked for.
kernel::AttentionDetail attention_detail(const Var& queries, const Var& keys_values,
                                         const AttentionOptions& options, const Var& relative_bias,
                                         bool with_probabilities);

// The same for the general op.
kernel::AttentionDetail attention_detail(const Var& queries, const Var& keys, const Var& values,
                                         const GeneralAttentionOptions& options,
                                         bool with_probabilities);

}  // namespace tapeformer
