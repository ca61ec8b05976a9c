// DistilBERT: BERT without token types, whose classifier has a ReLU where BERT's has a tanh.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_distilbert(ConfigFields& f, ModelConfig& m) {
  m.family = Family::kEncoder;
  m.norm_placement = NormPlacement::kPost;
  m.embedding_norm = true;
  m.norm_eps = 1e-12;
  m.pooler = PoolerActivation::kRelu;
  f.size("n_layers", m.layers, 6);
  f.size("n_heads", m.heads, 12);
  f.size("dim", m.width, 768);
  describe_synonyms(f, m, "n_layers", "n_heads", "dim");
  f.size("hidden_dim", m.ffn_width, 3072);
  f.size("max_position_embeddings", m.context, 512);
  f.activation("activation", m.activation, "gelu", plain_activations());
  if (m.predicts_tokens()) f.constant("tie_word_embeddings", true);
  f.write_only({{"dropout", m.dropout}, {"attention_dropout", 0.0}});
}

TensorNames distilbert_tensors(const ModelConfig& /*model*/, const Json& /*json*/) {
  Listing list;
  list.names.push_back({"head.bias", "vocab_projector.bias"});
  list.in("head.", "").add("transform", "vocab_transform").add("norm", "vocab_layer_norm");
  list.add("pooler", "pre_classifier").add("output", "classifier");
  list.in("", "distilbert.embeddings.").add("embedding", "word_embeddings");
  list.add("encoder.positions", "position_embeddings").add("encoder.embedding_norm", "LayerNorm");
  list.in_blocks("encoder", "distilbert.transformer.layer");
  list.add_parts("attention.qkv", "attention.", {"q_lin", "k_lin", "v_lin"});
  list.add("attention.out", "attention.out_lin").add("attention.norm", "sa_layer_norm");
  list.add("ffn.up", "ffn.lin1").add("ffn.down", "ffn.lin2").add("ffn.norm", "output_layer_norm");
  return list.names;
}

}  // namespace

Architecture distilbert_architecture() {
  Architecture result = {"distilbert", "DistilBertForMaskedLM", describe_distilbert,
                         distilbert_tensors};
  result.class_stem = "DistilBert";
  return result;
}

}  // namespace tapeformer
