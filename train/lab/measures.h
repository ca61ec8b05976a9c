#pragma once

// Measurements that the probe, the diagnostics and `inspect` share.

#include "autograd/tape.h"
#include "core/kernels.h"
#include "nn/transformer.h"

namespace tapeformer {

// Layers are numbered through the whole model, an encoder's first.
int64_t layer_count(const ModelConfig& model);
// The layer that a parameter or a sub-layer belongs to, by its name, if it is in a block.
std::optional<int64_t> layer_of(const std::string& name, const ModelConfig& model);

// The L2 norm of each layer's part of a buffer that is laid out like the gradients.
std::vector<double> norms_by_layer(const Transformer& model, const Tensor& flat);

double l2_norm(const Tensor& x);

// The stream that a "stream" mark shows as two terms.
Var stream_of(const Op& mark);

// What a recorded attention op did, by running its kernel again with the details switched on.
kernel::AttentionDetail attention_detail(const Op& attention, bool with_probabilities);

// The mean of some values and their sample deviation, which is 0 for one value.
struct Spread {
  double mean = 0, deviation = 0;
};
Spread spread_of(const std::vector<double>& values);

}  // namespace tapeformer
