#pragma once

// mlx-lm and CTranslate2 read a Hugging Face folder with code of their own, which honours less of
// config.json than transformers does. This is what they fix or lack, for models that generate.

#include "train/formats/architectures/architecture.h"
#include "train/tokenizers/tokenizer.h"

namespace tapeformer {

// The norm_eps to write for `model`: the one that a reader assumes of this type, if rescaled
// weights can make up for it and still suit f16 and bf16. Otherwise the model's own.
double portable_norm_eps(const Architecture& architecture, const ModelConfig& model);

// A clause for each reader that cannot run such a folder or would give other results, with the
// settings that it needs. Empty if there is none. `native` is resolved, and `tokenizer` may be
// null.
std::string reader_caveats(const Architecture& architecture, const ModelConfig& native,
                           const Tokenizer* tokenizer);

}  // namespace tapeformer
