#pragma once

#include "train/config/config.h"

namespace tapeformer {

// Refuses a key under `model` that is meant for the blocks and is off its default, if this model's
// block neither reads it nor behaves any differently for it. With init_from, the model's shape is
// not the user's choice, so only the block's own keys are tested.
void check_no_block_key_is_ignored(const Config& config);

}  // namespace tapeformer
