// BERT: a Post-Norm encoder.

#include <algorithm>

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_bert(ConfigFields& f, ModelConfig& m) {
  describe_sizes(f, m);
  bert_describe_shared(f, m);
}

TensorNames bert_tensors(const ModelConfig& /*model*/, const Json& /*json*/) {
  Listing list;
  list.names.push_back({"head.bias", "cls.predictions.bias"});
  list.in("head.", "cls.predictions.transform.").add("transform", "dense").add("norm", "LayerNorm");
  list.in("head.", "").add("pooler", "bert.pooler.dense").add("output", "classifier");
  bert_list_body(list, "bert.");
  return list.names;
}

}  // namespace

void bert_describe_shared(ConfigFields& f, ModelConfig& m) {
  m.family = Family::kEncoder;
  m.norm_placement = NormPlacement::kPost;
  m.embedding_norm = true;
  m.token_types = std::max<int64_t>(1, m.token_types);
  f.size("intermediate_size", m.ffn_width);
  f.size("type_vocab_size", m.token_types, 2);
  f.number("layer_norm_eps", m.norm_eps, 1e-12);
  f.activation("hidden_act", m.activation, "gelu", plain_activations());
  if (m.predicts_tokens()) f.constant("tie_word_embeddings", true);
  f.constant("position_embedding_type", "absolute");
  f.constant("is_decoder", false);
  f.constant("add_cross_attention", false);
  f.write_only({{"hidden_dropout_prob", m.dropout}, {"attention_probs_dropout_prob", 0.0}});
}

void bert_list_body(Listing& list, const std::string& prefix, const StoredForm& positions) {
  list.in("", prefix + "embeddings.").add("embedding", "word_embeddings", "token_embd");
  list.add("encoder.positions", "position_embeddings", "position_embd", TensorName::kWhole,
           positions);
  list.add("encoder.types", "token_type_embeddings", "token_types");
  list.add("encoder.embedding_norm", "LayerNorm", "token_embd_norm");
  list.in_blocks("encoder", prefix + "encoder.layer");
  list.add_parts("attention.qkv", "attention.self.", {"query", "key", "value"},
                 {"attn_q", "attn_k", "attn_v"});
  list.add("attention.out", "attention.output.dense", "attn_output");
  list.add("attention.norm", "attention.output.LayerNorm", "attn_output_norm");
  list.add("ffn.up", "intermediate.dense", "ffn_up").add("ffn.down", "output.dense", "ffn_down");
  list.add("ffn.norm", "output.LayerNorm", "layer_output_norm");
}

Architecture bert_architecture() {
  Architecture result = {"bert", "BertForMaskedLM", describe_bert, bert_tensors,
                         GgufForm{"bert", Activation::kGelu}};
  result.class_stem = "Bert";
  return result;
}

}  // namespace tapeformer
