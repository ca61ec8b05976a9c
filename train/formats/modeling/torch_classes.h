#pragma once

#include <set>

#include "train/formats/metadata.h"
#include "train/formats/recording/recording.h"

namespace tapeformer {

struct TorchClasses {
  // The last class is Network. Its forward method takes a batch, as `encode` does an
  // encoder-decoder's source.
  std::string code;
  std::vector<RawTensor> constants;  // its buffers, by their names in its state dict
};

// A class for each kind of module in the recording. `global_names` are those that the rest of the
// file defines.
TorchClasses write_torch_classes(const Transformer& model, const RecordedPass& pass,
                                 const std::set<std::string>& global_names);

}  // namespace tapeformer
