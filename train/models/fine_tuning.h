#pragma once

// The weights that init_from takes from its model.

#include "train/models/loading.h"

namespace tapeformer {

// Whether a model of `now` has labels, and nothing of the head of `before` to score them with.
bool has_new_head(const ModelConfig& before, const ModelConfig& now);

// Copies each parameter of `source` to `model` by name, and notes those that only one of them has.
// Returns the metadata of `source`, with what a shorter context has no room for.
ModelMetadata take_weights(const StoredModel& source, const Transformer& model);

}  // namespace tapeformer
