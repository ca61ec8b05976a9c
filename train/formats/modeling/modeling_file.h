#pragma once

#include "nn/transformer.h"
#include "train/formats/metadata.h"

namespace tapeformer {

// The Python code with which transformers runs a model that none of its own types can hold.
struct ModelingFile {
  std::string code;
  std::vector<RawTensor> constants;  // to store with the weights
  std::string model_class;
  std::string auto_class;    // such as AutoModelForCausalLM
  std::string why_no_cache;  // if the model generates, but reads all again for each token
};

// Writes it from a recording of the forward pass. Throws an InputError that names the block if that
// cannot be recorded.
ModelingFile make_modeling_file(const Transformer& model);

}  // namespace tapeformer
