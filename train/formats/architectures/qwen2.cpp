// Qwen2: Llama with biases on Q, K and V.

#include <algorithm>

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_qwen2(ConfigFields& f, ModelConfig& m) {
  llama_describe_shared(f, m, {.has_local_layers = true});
  m.qkv_bias = true;
  describe_rope(f, m.rope_base[0], 10000);
  qwen2_describe_windows(f, m);
}

}  // namespace

// Any layers may be local, and they share one window. Older files have no layer_types, and make the
// layers from max_window_layers on local.
void qwen2_describe_windows(ConfigFields& f, ModelConfig& m) {
  int64_t window = std::ranges::max(m.window);
  bool has_window = window > 0;
  f.flag("use_sliding_window", has_window, false);
  if (!f.reading()) {
    Json types;
    for (int64_t layer = 0; has_window && layer < m.layers; ++layer)
      types.push_back(m.window[layer] > 0 ? "sliding_attention" : "full_attention");
    return f.write_only(
        {{"layer_types", types}, {"sliding_window", has_window ? Json(window) : Json()}});
  }
  if (has_window) f.size("sliding_window", window);
  const Json& types = f.keys().use("layer_types");
  for (const Json& type : types) {
    if (type != "full_attention" && (type != "sliding_attention" || !has_window))
      f.keys().unsupported("layer_types");
  }
  if (!has_window) return;
  double first_local = 0;
  f.number("max_window_layers", first_local, 28);
  if (!types.is_null() && (!types.is_array() || std::ssize(types) != m.layers))
    refuse("{}: layer_types must have an entry for each of {} layers", f.keys().file(), m.layers);
  m.window.clear();
  for (int64_t layer = 0; layer < m.layers; ++layer) {
    const bool is_local = types.is_null() ? static_cast<double>(layer) >= first_local
                                          : types[layer] == "sliding_attention";
    m.window.push_back(is_local ? window : 0);
  }
}

Architecture qwen2_architecture() {
  Architecture result = {
      "qwen2", "Qwen2ForCausalLM", describe_qwen2, llama_tensors,
      GgufForm{.name = "qwen2", .activation = Activation::kSwiGlu, .derives_head_size = true}};
  result.class_stem = "Qwen2";
  return result;
}

}  // namespace tapeformer
