#pragma once

#include "nn/block.h"

namespace tapeformer {

struct RegisteredBlock {
  BlockMaker make;
  BlockTraits traits;
};

// The block that model.block names. Throws a ConfigError if this process has not registered it.
RegisteredBlock find_block(const std::string& name);

}  // namespace tapeformer
