#pragma once

// Measurements that the probe, the diagnostics and `inspect` share.

#include "nn/transformer.h"
#include "train/engine/readings.h"

namespace tapeformer {

// The L2 norm of each layer's part of a buffer that is laid out like the gradients. Layers are
// numbered through the whole model, an encoder's first.
void read_norms_by_layer(const Transformer& model, const Tensor& flat, Readings& readings,
                         std::vector<double>& norms);

double l2_norm(const Tensor& x);

// Shows `reader` the stream after each block, as [batch, length, width]. mHC and Attention
// Residuals have no such stream, so there it is what the last sub-layer read plus its update.
void read_streams(Hooks& hooks, const ModelConfig& model, const Hooks::Reader& reader);

// The mean of some values and their sample deviation, which is 0 for one value.
struct Spread {
  double mean = 0, deviation = 0;
};
Spread spread_of(const std::vector<double>& values);

}  // namespace tapeformer
