// Llama: Pre-Norm, RMSNorm, RoPE and a gated FFN.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_llama(ConfigFields& f, ModelConfig& m) {
  bool bias = m.bias;
  llama_describe_shared(f, m, {});
  describe_rope(f, m.rope_base[0], 10000, {.scaling = &m.rope_scaling});
  f.flag("attention_bias", bias, false);
  f.constant("mlp_bias", m.bias = bias, false);
}

}  // namespace

void llama_describe_shared(ConfigFields& f, ModelConfig& m, const LlamaDefaults& defaults) {
  m.norm = NormKind::kRmsNorm;
  m.positions = Positions::kRope;
  m.bias = false;
  describe_sizes(f, m);
  f.size("intermediate_size", m.ffn_width);
  f.size("num_key_value_heads", m.kv_heads, m.heads);
  f.size("head_dim", m.head_size, defaults.head_size.value_or(m.width / m.heads));
  f.number("rms_norm_eps", m.norm_eps, defaults.norm_eps);
  f.activation(defaults.activation_key, m.activation, defaults.activation,
               {{"silu", Activation::kSwiGlu},
                {"gelu_pytorch_tanh", Activation::kGeGlu},
                {"gelu_new", Activation::kGeGlu}});
  f.flag("tie_word_embeddings", m.tie_embeddings, defaults.tied);
  if (!f.reading() || defaults.has_local_layers) return;
  for (const Json& type : f.keys().use("layer_types")) {
    if (type != "full_attention") f.keys().unsupported("layer_types");
  }
}

TensorNames llama_tensors(const ModelConfig& /*model*/, const Json& /*json*/) {
  Listing list;
  list.add("head", "lm_head", "output").add("embedding", "model.embed_tokens", "token_embd");
  list.add("head.output", "score").add("decoder.final_norm", "model.norm", "output_norm");
  list.in_blocks("decoder", "model.layers");
  list.add_parts("attention.qkv", "self_attn.", {"q_proj", "k_proj", "v_proj"},
                 {"attn_q", "attn_k", "attn_v"});
  list.add("attention.out", "self_attn.o_proj", "attn_output");
  list.add_parts("ffn.up", "mlp.", {"gate_proj", "up_proj"}, {"ffn_gate", "ffn_up"});
  list.add("ffn.down", "mlp.down_proj", "ffn_down");
  list.add("attention.query_norm", "self_attn.q_norm", "attn_q_norm");
  list.add("attention.key_norm", "self_attn.k_norm", "attn_k_norm");
  list.add("attention.norm", "input_layernorm", "attn_norm");
  // "post_attention_layernorm" names the FFN's input norm in Llama, and attention's output norm in
  // OLMo 2.
  list.add("attention.output_norm", "post_attention_layernorm", "post_attention_norm");
  list.add("ffn.norm", "post_attention_layernorm", "ffn_norm");
  list.add("ffn.output_norm", "post_feedforward_layernorm", "post_ffw_norm");
  return list.names;
}

Architecture llama_architecture() {
  Architecture result = {
      "llama", "LlamaForCausalLM", describe_llama, llama_tensors,
      GgufForm{.name = "llama", .activation = Activation::kSwiGlu, .rotates_neighbours = true}};
  result.heads_divide_width = true;
  result.class_stem = "Llama";
  return result;
}

}  // namespace tapeformer
