// Qwen3-MoE: Qwen3 with a mixture of experts in place of each FFN.

#include <algorithm>

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_qwen3_experts(ConfigFields& f, ModelConfig& m) {
  m.experts = std::max<int64_t>(2, m.experts);
  m.active_experts = m.experts_per_token();
  // transformers 5 writes the first of these names, and reads both.
  const bool has_new_name = f.reading() && !f.keys().use("num_local_experts").is_null();
  f.size(has_new_name ? "num_local_experts" : "num_experts", m.experts, 128);
  f.synonym("num_experts", "num_local_experts", m.experts);
  if (m.experts < 2) refuse("{}: a qwen3_moe model needs two experts or more", f.keys().file());
  f.size("num_experts_per_tok", m.active_experts, 8);
  f.size("moe_intermediate_size", m.ffn_width, 768);
  // As in nn/experts.cpp, the gates sum to 1 unless there is only one.
  f.constant("norm_topk_prob", *m.active_experts > 1, false);
  f.constant("decoder_sparse_step", 1);
  f.constant("mlp_only_layers", Json::array());
  if (f.reading()) f.keys().harmless({"router_aux_loss_coef"});
}

void describe_qwen3_moe(ConfigFields& f, ModelConfig& m) {
  m.qk_norm = QueryKeyNorm::kHead;
  llama_describe_shared(f, m, {});
  f.size("num_key_value_heads", m.kv_heads, 4);
  describe_rope(f, m.rope_base[0], 10000);
  f.constant("attention_bias", false);
  describe_qwen3_experts(f, m);
  // Every layer is local, or none is.
  bool has_window = m.window[0] > 0;
  f.flag("use_sliding_window", has_window, false);
  if (has_window) f.size("sliding_window", m.window[0]);
}

// In GGUF all the experts of a layer share a name, under which they are stacked.
TensorNames qwen3_moe_tensors(const ModelConfig& model, const Json& json) {
  Listing list;
  list.names = llama_tensors(model, json);
  list.in_blocks("decoder", "model.layers").add("ffn.router", "mlp.gate", "ffn_gate_inp");
  for (int64_t expert = 0; expert < model.experts; ++expert) {
    const std::string ours = fmt::format("ffn.experts.{}.", expert);
    const std::string theirs = fmt::format("mlp.experts.{}.", expert);
    list.add_parts(ours + "up", theirs, {"gate_proj", "up_proj"}, {"ffn_gate_exps", "ffn_up_exps"});
    list.add(ours + "down", theirs + "down_proj", "ffn_down_exps");
  }
  return list.names;
}

}  // namespace

Architecture qwen3_moe_architecture() {
  Architecture result = {
      "qwen3_moe", "Qwen3MoeForCausalLM", describe_qwen3_moe, qwen3_moe_tensors,
      GgufForm{.name = "qwen3moe", .activation = Activation::kSwiGlu, .ollama_splitting = "qwen2"}};
  result.class_stem = "Qwen3Moe";
  return result;
}

}  // namespace tapeformer
