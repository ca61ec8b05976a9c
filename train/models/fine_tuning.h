#pragma once

// The weights that init_from takes from its model.

#include "train/models/loading.h"

namespace tapeformer {

// Copies each parameter of `source` to `model` by name, and notes those that only one of them has.
// Returns the metadata of `source`, with what a shorter context has no room for.
ModelMetadata take_weights(const StoredModel& source, const Transformer& model);

}  // namespace tapeformer
