// BART: Marian with learned positions, which count from 2, and a norm on each stack's input.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_bart(ConfigFields& f, ModelConfig& m) {
  m.norm_placement = NormPlacement::kPost;
  m.embedding_norm = true;
  pegasus_describe(f, m);
  m.positions = Positions::kLearned;
  if (f.reading()) f.keys().harmless({"student_??coder_layers"});
}

TensorNames bart_tensors(const ModelConfig& model, const Json& json) {
  Listing list;
  list.names = pegasus_architecture().tensors(model, json);
  for (const std::string stack : {"encoder", "decoder"}) {
    list.in(stack + ".", "model." + stack + ".").add("embedding_norm", "layernorm_embedding");
    list.add("positions", "embed_positions", "", TensorName::kWhole, after_two_rows());
  }
  return list.names;
}

}  // namespace

Architecture bart_architecture() {
  Architecture result = {"bart", "BartForConditionalGeneration", describe_bart, bart_tensors};
  result.heads_divide_width = true;
  return result;
}

}  // namespace tapeformer
