#pragma once

// Between a model here and the same model as an architecture holds it.

#include <memory>

#include "nn/transformer.h"
#include "train/formats/architectures/architecture.h"

namespace tapeformer {

// The model that an architecture builds from a config.json. `keys` learns of those that it reads.
ModelConfig read_model_config(const Architecture& architecture, KnownKeys& keys);
// The same for one that we wrote, or have imported before.
ModelConfig read_model_config(const Architecture& architecture, const Json& json);

// Whether a class, such as BertForQuestionAnswering, has a head that we cannot compute.
bool has_foreign_head(const Architecture& architecture, const std::string& model_class);

// How well an architecture fits a model.
struct ArchitectureMatch {
  const Architecture* architecture;
  Json json;           // its config.json
  ModelConfig native;  // what that describes, with every field resolved
  // The differences that no change of the weights makes up for, such as "model.norm is rmsnorm,
  // where it needs layernorm". The architecture can hold the model if there are none.
  std::vector<std::string> obstacles;
};
ArchitectureMatch match(const Architecture& architecture, const ModelConfig& model);

// A model of the config `native` that computes the same logits. Missing biases become zeros, and
// DeepNorm's alpha, muP's divisors, LayerScale, LayerNorm Scaling, the attention and embedding
// scales, and a change of norm_eps move into the weights.
std::unique_ptr<Transformer> rewrite(const Transformer& model, const ModelConfig& native);

// One stored tensor: a run of one parameter's rows.
struct TensorLink {
  std::string hugging_face, gguf;
  StoredForm form;
  Parameter parameter;
  int64_t first_element;
  Shape shape;

  Tensor values() const { return parameter.var().value().view(first_element, shape); }
};
// They cover every parameter of `model`, adapters aside. It need not be allocated yet.
std::vector<TensorLink> link_tensors(const Architecture& architecture, const Transformer& model,
                                     const Json& json);

}  // namespace tapeformer
