#pragma once

#include <memory>

#include "nn/transformer.h"
#include "train/config/config.h"

namespace tapeformer {

// The model of a config: its blocks, its task's head, and train.freeze applied. Its parameters are
// declared, and take no memory until they are initialised or read.
std::unique_ptr<Transformer> make_model(const Config& config);

}  // namespace tapeformer
