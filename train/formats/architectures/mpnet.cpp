// MPNet: RoBERTa without token types, and with T5's relative bias in its attention.

#include "nn/positions.h"
#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_mpnet(ConfigFields& f, ModelConfig& m) {
  m.family = Family::kEncoder;
  m.norm_placement = NormPlacement::kPost;
  m.embedding_norm = true;
  m.relative_bias = true;
  roberta_describe_shared(f, m);
  f.size("intermediate_size", m.ffn_width);
  f.number("layer_norm_eps", m.norm_eps, 1e-12);
  f.activation("hidden_act", m.activation, "gelu", plain_activations());
  f.constant("relative_attention_num_buckets", kRelativeBuckets);
  if (m.predicts_tokens()) f.constant("tie_word_embeddings", true);
  f.write_only({{"hidden_dropout_prob", m.dropout}, {"attention_probs_dropout_prob", 0.0}});
}

TensorNames mpnet_tensors(const ModelConfig& model, const Json& /*json*/) {
  Listing list;
  roberta_list_heads(list, model);
  list.in("", "mpnet.embeddings.").add("embedding", "word_embeddings");
  list.add("encoder.positions", "position_embeddings", "", TensorName::kWhole, after_two_rows());
  list.add("encoder.embedding_norm", "LayerNorm");
  list.in("encoder.", "mpnet.encoder.").add("relative_bias", "relative_attention_bias");
  list.in_blocks("encoder", "mpnet.encoder.layer");
  list.add_parts("attention.qkv", "attention.attn.", {"q", "k", "v"});
  list.add("attention.out", "attention.attn.o").add("attention.norm", "attention.LayerNorm");
  list.add("ffn.up", "intermediate.dense").add("ffn.down", "output.dense");
  return list.add("ffn.norm", "output.LayerNorm").names;
}

}  // namespace

Architecture mpnet_architecture() {
  Architecture result = {"mpnet", "MPNetForMaskedLM", describe_mpnet, mpnet_tensors};
  result.heads_divide_width = true;
  result.class_stem = "MPNet";
  result.padding_id = 1;
  return result;
}

}  // namespace tapeformer
