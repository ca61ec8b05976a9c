// GPT-2: Pre-Norm, LayerNorm and learned positions.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_gpt2(ConfigFields& f, ModelConfig& m) {
  gpt2_describe_shared(f, m);
  f.size("n_positions", m.context, 1024);
  f.synonym("max_position_embeddings", "n_positions", m.context);
  // mlx-lm needs this older name. It knows one activation, so for another it had better fail.
  if (m.activation == Activation::kGeluTanh) f.write_only({{"n_ctx", m.context}});
  f.size("n_inner", m.ffn_width, 4 * m.width);
  f.activation("activation_function", m.activation, "gelu_new", plain_activations());
  f.constant("scale_attn_weights", true);
  f.constant("scale_attn_by_inverse_layer_idx", false);
  f.constant("add_cross_attention", false);
}

}  // namespace

void gpt2_describe_shared(ConfigFields& f, ModelConfig& m) {
  f.size("n_layer", m.layers, 12);
  f.size("n_head", m.heads, 12);
  f.size("n_embd", m.width, 768);
  describe_synonyms(f, m, "n_layer", "n_head", "n_embd");
  f.number("layer_norm_epsilon", m.norm_eps, 1e-5);
  f.flag("tie_word_embeddings", m.tie_embeddings, true);
  f.write_only({{"resid_pdrop", m.dropout}, {"embd_pdrop", m.dropout}, {"attn_pdrop", 0.0}});
}

TensorNames gpt2_tensors_with(const std::string& token_table, const std::string& position_table) {
  // Its Conv1D layers store their matrices as [inputs, outputs].
  const auto flip = [](const Var& x) { return transpose(x); };
  const StoredForm transposed{[](const Shape& ours) {
                                return Shape{ours[1], ours[0]};
                              },
                              flip, flip};
  Listing list;
  list.add("head", "lm_head", "output").add("head.output", "score").in("", "transformer.");
  list.add("embedding", token_table, "token_embd");
  list.add("decoder.positions", position_table, "position_embd");
  list.add("decoder.final_norm", "ln_f", "output_norm").in_blocks("decoder", "transformer.h");
  list.add("attention.norm", "ln_1", "attn_norm").add("ffn.norm", "ln_2", "ffn_norm");
  for (const auto& [ours, theirs, gguf] : {std::tuple("attention.qkv", "attn.c_attn", "attn_qkv"),
                                           {"attention.out", "attn.c_proj", "attn_output"},
                                           {"ffn.up", "mlp.c_fc", "ffn_up"},
                                           {"ffn.down", "mlp.c_proj", "ffn_down"}}) {
    list.add(ours, theirs, gguf, TensorName::kWhole, transposed);
  }
  return list.names;
}

Architecture gpt2_architecture() {
  Architecture result = {
      "gpt2", "GPT2LMHeadModel", describe_gpt2,
      [](const ModelConfig&, const Json&) { return gpt2_tensors_with("wte", "wpe"); },
      GgufForm{"gpt2", Activation::kGeluTanh}};
  result.class_stem = "GPT2";
  result.is_stored_bare = true;
  return result;
}

}  // namespace tapeformer
