// Gemma 3: Llama with norms on both sides of each sub-layer, and layers of local attention.

#include <algorithm>
#include <cmath>

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

// Each layer is local or global. There is one window, and one RoPE base for each kind.
void describe_gemma_layers(ConfigFields& f, ModelConfig& m) {
  int64_t window = std::max<int64_t>(1, std::ranges::max(m.window));
  std::array<double, 2> bases = {m.rope_base[0], m.rope_base[0]};  // global, local
  Json types = Json::array();
  for (size_t layer = 0; layer < m.window.size(); ++layer) {
    bases[m.window[layer] > 0 ? 1 : 0] = m.rope_base[layer];
    types.push_back(m.window[layer] > 0 ? "sliding_attention" : "full_attention");
  }
  // Before 4.53, transformers reads only the period. Null makes it fail where there is none.
  const int64_t every = window_period(m);
  f.write_only(
      {{"layer_types", types}, {"sliding_window_pattern", every > 0 ? Json(every) : Json()}});
  f.size("sliding_window", window, 4096);
  describe_rope(f, bases[0], 1e6, {.layers = RopeLayers::kGlobal});
  describe_rope(f, bases[1], 1e4, {"rope_local_base_freq", RopeLayers::kLocal});
  if (!f.reading()) return;
  int64_t period = 0;
  f.size("sliding_window_pattern", period, 6);
  types = f.keys().use("layer_types");
  for (const Json& type : types) {
    if (type != "sliding_attention" && type != "full_attention")
      f.keys().unsupported("layer_types");
  }
  m.window.clear();
  m.rope_base.clear();
  for (int64_t layer = 0;
       layer < (types.is_array() ? std::ssize(types) : std::min(period, m.layers)); ++layer) {
    const bool local = types.is_array() ? types[layer] == "sliding_attention" : layer + 1 < period;
    m.window.push_back(local ? window : 0);
    m.rope_base.push_back(bases[local ? 1 : 0]);
  }
}

void describe_gemma3(ConfigFields& f, ModelConfig& m) {
  m.norm_placement = NormPlacement::kSandwich;
  m.qk_norm = QueryKeyNorm::kHead;
  llama_describe_shared(f, m, {"hidden_activation", "gelu_pytorch_tanh", 1e-6, true, 256, true});
  describe_gemma_layers(f, m);
  int64_t scalar = *m.head_size;
  f.size("query_pre_attn_scalar", scalar, 256);
  m.attention_scale = 1 / std::sqrt(scalar);
  m.embedding_scale = std::sqrt(m.width);
  f.constant("attention_bias", false);
  f.constant("final_logit_softcapping", nullptr);
  f.constant("attn_logit_softcapping", nullptr);
  f.constant("use_bidirectional_attention", false);
}

// Its norms multiply by 1 + w.
TensorNames gemma3_tensors(const ModelConfig& m, const Json& json) {
  TensorNames names = llama_tensors(m, json);
  for (TensorName& name : names) {
    if (!name.ours.ends_with("norm.weight")) continue;
    name.form.write = [](const Var& gain) { return gain - 1; };
    name.form.read = [](const Var& w) { return w + 1; };
    if (name.ours.ends_with(".ffn.norm.weight"))
      name.hugging_face = "model.layers.{}.pre_feedforward_layernorm.weight";
  }
  return names;
}

}  // namespace

Architecture gemma3_architecture() {
  Architecture result = {"gemma3_text", "Gemma3ForCausalLM", describe_gemma3, gemma3_tensors,
                         GgufForm{.name = "gemma3",
                                  .activation = Activation::kGeGlu,
                                  .has_windows = true,
                                  .ollama_splitting = "gpt-2"}};
  result.heads_divide_width = true;
  return result;
}

}  // namespace tapeformer
