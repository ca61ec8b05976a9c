#pragma once
// Ops for blocks that mix several streams, or that send each token to a few of several experts.

#include <vector>

#include "autograd/var.h"

namespace tapeformer {

// RMSNorm with no gain, and then `linear`, in f32. For weights of a few rows.
Var normed_linear(const Var& x, const Var& weight, float epsilon);

// The last axis of each source is one or more runs of `width` columns, K in all. For each token,
// `weights` holds an f32 [K, M] matrix, and the result M runs: run j is sum_i weights[i, j] run i.
Var mix(const std::vector<Var>& sources, const Var& weights, int64_t width);

// The last axis holds the logits of a square matrix. Their exponentials are divided by their row's
// sum and then by their column's, `rounds` times. So columns sum to 1, and rows nearly do.
Var sinkhorn(const Var& logits, int64_t rounds);

// A constant that is 1 at the k largest of each row and 0 elsewhere. Ties go to the earlier column.
Var top_k_mask(const Var& scores, int64_t k);

// [rows, width]: the rows of x where that column of `chosen` is 1, in order. A few others may
// follow, to round the count, since oneDNN compiles a product for each new shape.
Var take_rows(const Var& x, const Var& chosen, int64_t column);

// The reverse, for every column at once: each row is the sum of the parts' rows that were taken
// from it. The rows that only round the count must hold zeros.
Var put_rows(const std::vector<Var>& parts, const Var& chosen);

}  // namespace tapeformer
