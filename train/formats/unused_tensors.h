#pragma once

// The tensors of a Hugging Face folder that fill no parameter. Each is a copy of one that does, or
// follows from the config, or belongs to a head that is not in use. Any other is refused.

#include "train/formats/conversion.h"
#include "train/formats/known_keys.h"

namespace tapeformer {

// Whether two stored tensors have the same shape and values.
bool same_values(const StoredTensor& a, const StoredTensor& b);

// Accounts for those of `all` that are not `used`, which has the tensor of each of `links`. Returns
// the ones to keep for an export. With `lacks_head`, all that lie outside the model's body are
// taken for that head's.
std::vector<RawTensor> unused_tensors(const Architecture& architecture, const ModelConfig& model,
                                      const std::vector<TensorLink>& links,
                                      const std::vector<StoredTensor>& used,
                                      std::map<std::string, StoredTensor> all, bool lacks_head,
                                      const NamePatterns& vouched);

}  // namespace tapeformer
