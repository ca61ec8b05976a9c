#pragma once

#include <memory>

#include "nn/transformer.h"
#include "train/config/config.h"

namespace tapeformer {

// The model of a config: its blocks, its task's head and its adapters, with train.freeze applied.
// Its parameters are declared, and take no memory until they are initialised or read.
std::unique_ptr<Transformer> make_model(const Config& config);

// Gives `plain`, which is `adapted` without adapters, the weights with which it computes the same.
void merge_adapters(const Transformer& adapted, double scale, Transformer& plain);

}  // namespace tapeformer
