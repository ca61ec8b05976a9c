// RoBERTa: BERT with other heads, whose positions count from 2.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

constexpr int64_t kFirstPosition = 2;  // one past the id of <pad>

void describe_roberta(ConfigFields& f, ModelConfig& m) {
  m.context += kFirstPosition;
  describe_sizes(f, m);
  m.context -= kFirstPosition;
  f.constant("pad_token_id", kFirstPosition - 1);
  // Its head of tokens has a GELU whatever hidden_act says, while ours follows the blocks.
  if (!f.reading() && m.predicts_tokens()) m.activation = Activation::kGelu;
  if (f.reading() && f.keys().use("architectures").dump().find("ForMaskedLM") != std::string::npos)
    f.keys().only("hidden_act", {"gelu"});
  bert_describe_shared(f, m);
}

TensorNames roberta_tensors(const ModelConfig& model, const Json& /*json*/) {
  Listing list;
  list.in("head.", "lm_head.").add("transform", "dense").add("norm", "layer_norm");
  list.names.push_back({"head.bias", "lm_head.bias"});
  list.in("head.", "classifier")
      .add("pooler", ".dense")
      .add("output", model.has_pooler() ? ".out_proj" : "");
  // No real token reads the table's first two rows.
  bert_list_body(
      list, "roberta.",
      {[](const Shape& ours) { return ours.with(0, ours[0] + kFirstPosition); },
       [](const Var& ours) {
         return concat({Var(Tensor::zeros(ours.shape().with(0, kFirstPosition))), ours}, 0);
       },
       [](const Var& stored) { return slice(stored, 0, kFirstPosition, stored.shape()[0]); }});
  return list.names;
}

}  // namespace

Architecture roberta_architecture() {
  Architecture result = {"roberta", "RobertaForMaskedLM", describe_roberta, roberta_tensors};
  result.class_stem = "Roberta";
  return result;
}

}  // namespace tapeformer
