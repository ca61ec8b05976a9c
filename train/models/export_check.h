#pragma once

// Checks that an export answers as its model does, before it replaces anything.

#include "train/formats/number_formats.h"
#include "train/formats/stored_model.h"

namespace tapeformer {

// A model's logits, or its vector, for one fixed input.
Tensor probe_outputs(const Transformer& model);

// Reads the Hugging Face or PEFT folder that was written from `source`. Throws an InputError unless
// it gives the same ids and, to within the rounding of `format`, the `expected` probe_outputs.
void check_read_back(const std::filesystem::path& folder, const StoredModel& source,
                     const Tensor& expected, NumberFormat format);

// PEFT takes the weights, the vocabulary and the generation settings from an adapter's base, and
// none from its own folder. Returns the name of that base. Throws an InputError unless it is the
// model that the run trained on, and generates as the run does.
std::string checked_base(const StoredModel& source, const Transformer& adapted);

}  // namespace tapeformer
