// The maximal update parametrisation, muP (Yang et al., 2022), and its form for depth, CompleteP
// (Dey et al., 2025). Under them, the best learning rate of a small model is also that of a large
// one. With m = width / base_width, and at a fixed head size:
//
//   - a hidden matrix starts with its variance divided by m, and Adam moves it m times more slowly;
//   - the embeddings and the head start and learn as they do at the base width;
//   - the logits are divided by m;
//   - each sub-layer's update is divided by layers / base_layers.
#pragma once

#include "autograd/parameters.h"
#include "nn/config.h"

namespace tapeformer {

// Both are 1 for a plain model.
inline float width_ratio(const ModelConfig& config) {
  return static_cast<float>(config.width) /
         static_cast<float>(config.base_width.value_or(config.width));
}
inline float depth_ratio(const ModelConfig& config) {
  return static_cast<float>(config.layers) /
         static_cast<float>(config.base_layers.value_or(config.layers));
}

// Applies the first two rules to a parameter that was declared as for a plain model.
void scale_for_width(const ModelConfig& config, ParameterSpec& spec);

}  // namespace tapeformer
