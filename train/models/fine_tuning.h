#pragma once

// What init_from takes from its model.

#include "train/models/loading.h"

namespace tapeformer {

// Gives `config` the architecture of `source`, and keeps its own dropout and block. Its context is
// the one that it sets, or else `window`. Notes the keys that this overrules.
void adopt_architecture(const Config& source, int64_t window, Config& config);
inline void adopt_architecture(const StoredModel& source, Config& config) {
  adopt_architecture(
      source.config,
      source.training_context > 0 ? source.training_context : source.config.model.context, config);
}

// `config` as a run would complete it, with the architecture of init_from, and with
// model.vocab_size from its data unless that is set.
Config with_vocabulary(Config config);

// Copies each parameter of `source` to `model` by name, and notes those that only one of them has.
// Returns the metadata of `source`, with what a shorter context has no room for.
ModelMetadata take_weights(const StoredModel& source, const Transformer& model);

}  // namespace tapeformer
