#pragma once

// What `info` says: a model's size, work, memory and exports, found without building it.

#include "train/formats/stored_model.h"

namespace tapeformer {

// With `by_parameter`, each parameter's name and shape instead.
OrderedJson model_info(const StoredModel& model, bool by_parameter = false);
// The same for the model that a config would train.
OrderedJson config_info(const Request& request, bool by_parameter = false);

}  // namespace tapeformer
