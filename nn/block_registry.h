#pragma once

#include "nn/block.h"

namespace tapeformer {

// The block that model.block names. Throws a ConfigError if this process has not registered it.
BlockMaker find_block(const std::string& name);

}  // namespace tapeformer
