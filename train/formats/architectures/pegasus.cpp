// Pegasus: the 2017 encoder-decoder under Pre-Norm.

#include <cmath>

#include "nn/positions.h"
#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

TensorNames pegasus_tensors(const ModelConfig& /*model*/, const Json& /*json*/) {
  const StoredForm one_row{[](const Shape& ours) { return Shape{1, ours[0]}; }};
  Listing list;
  list.add("embedding", "model.shared");
  list.names.push_back({"head.bias", "final_logits_bias", "", TensorName::kWhole, one_row});
  for (const char* stack : {"encoder", "decoder"}) pegasus_list_stack(list, stack);
  return list.names;
}

std::vector<LazyTensor> sinusoid_tensors(const ModelConfig& m) {
  const auto table = [context = m.context, width = m.width] {
    return sinusoid_table(context, width);
  };
  return {{"model.encoder.embed_positions.weight", {m.context, m.width}, table},
          {"model.decoder.embed_positions.weight", {m.context, m.width}, table}};
}

}  // namespace

void pegasus_describe(ConfigFields& f, ModelConfig& m) {
  m.family = Family::kEncoderDecoder;
  m.positions = Positions::kSinusoidal;
  m.head_bias = true;
  f.size("d_model", m.width);
  f.size("decoder_layers", m.layers);
  f.size("encoder_layers", m.encoder_layers);
  f.size("decoder_attention_heads", m.heads);
  f.constant("encoder_attention_heads", m.heads);
  describe_synonyms(f, m, "encoder_layers", "encoder_attention_heads", "d_model");
  f.size("decoder_ffn_dim", m.ffn_width);
  f.constant("encoder_ffn_dim", *m.ffn_width);
  f.size("max_position_embeddings", m.context, 1024);
  f.activation("activation_function", m.activation, "gelu", plain_activations());
  bool scaled = m.embedding_scale != 1;
  f.flag("scale_embedding", scaled, false);
  m.embedding_scale = scaled ? std::sqrt(m.width) : 1;
  f.constant("tie_word_embeddings", true);
  f.write_only(
      {{"dropout", m.dropout}, {"forced_eos_token_id", nullptr}, {"is_encoder_decoder", true}});
  // transformers ignores these two, and CTranslate2 needs them.
  f.write_only(
      {{"normalize_before", !m.normalises_stream()}, {"normalize_embedding", m.embedding_norm}});
}

void pegasus_list_stack(Listing& list, const std::string& stack) {
  list.in(stack + ".", "model." + stack + ".").add("final_norm", "layer_norm");
  list.in_blocks(stack, "model." + stack + ".layers");
  list.add_parts("attention.qkv", "self_attn.", {"q_proj", "k_proj", "v_proj"});
  list.add("attention.out", "self_attn.out_proj").add("attention.norm", "self_attn_layer_norm");
  list.add("cross_attention.query", "encoder_attn.q_proj");
  list.add_parts("cross_attention.key_value", "encoder_attn.", {"k_proj", "v_proj"});
  list.add("cross_attention.out", "encoder_attn.out_proj")
      .add("cross_attention.norm", "encoder_attn_layer_norm");
  list.add("ffn.up", "fc1").add("ffn.down", "fc2").add("ffn.norm", "final_layer_norm");
}

Architecture pegasus_architecture() {
  return {"pegasus",        "PegasusForConditionalGeneration",
          pegasus_describe, pegasus_tensors,
          std::nullopt,     sinusoid_tensors};
}

}  // namespace tapeformer
