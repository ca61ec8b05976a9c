#pragma once

#include "core/tensor.h"

namespace tapeformer {

// [positions, width]: all the sines, then all the cosines. The 2017 paper interleaves them, which
// is the same model with its columns renamed; this is the order that Marian and Pegasus load.
Tensor sinusoid_table(int64_t positions, int64_t width);

constexpr int32_t kRelativeBuckets = 32;
constexpr int64_t kFarthestBucketDistance = 128;

// T5's bucket for a key that lies `offset` places after its query: exact nearby, and logarithmic
// out to kFarthestBucketDistance. One-way attention spends no buckets on later keys.
int32_t relative_bucket(int64_t offset, bool bidirectional);

// i32 [2 reach + 1]: the buckets in the order that the attention op wants its bias.
Tensor relative_buckets(int64_t reach, bool bidirectional);

// The mean number of keys that a query of a full context attends to.
double keys_seen(int64_t context, int64_t window, bool causal);

}  // namespace tapeformer
