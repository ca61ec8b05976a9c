// RoBERTa: BERT with other heads, whose positions count from 2.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_roberta(ConfigFields& f, ModelConfig& m) {
  roberta_describe_shared(f, m);
  bert_describe_shared(f, m);
}

TensorNames roberta_tensors(const ModelConfig& model, const Json& /*json*/) {
  Listing list;
  roberta_list_heads(list, model);
  bert_list_body(list, "roberta.", after_two_rows());
  return list.names;
}

}  // namespace

void roberta_describe_shared(ConfigFields& f, ModelConfig& m) {
  constexpr int64_t kFirstPosition = 2;  // one past the id of <pad>
  m.context += kFirstPosition;
  describe_sizes(f, m, 512);
  m.context -= kFirstPosition;
  f.constant("pad_token_id", kFirstPosition - 1);
  // Its head of tokens has a GELU whatever hidden_act says, while ours follows the blocks.
  if (!f.reading() && m.predicts_tokens()) m.activation = Activation::kGelu;
  if (f.reading() && f.keys().use("architectures").dump().find("ForMaskedLM") != std::string::npos)
    f.keys().only("hidden_act", {"gelu"});
}

void roberta_list_heads(Listing& list, const ModelConfig& model) {
  list.in("head.", "lm_head.").add("transform", "dense").add("norm", "layer_norm");
  list.names.push_back({"head.bias", "lm_head.bias"});
  list.in("head.", "classifier")
      .add("pooler", ".dense")
      .add("output", model.has_pooler() ? ".out_proj" : "");
}

Architecture roberta_architecture() {
  Architecture result = {"roberta", "RobertaForMaskedLM", describe_roberta, roberta_tensors};
  result.class_stem = "Roberta";
  result.padding_id = 1;
  return result;
}

}  // namespace tapeformer
