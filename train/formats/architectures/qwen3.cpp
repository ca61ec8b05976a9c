// Qwen3: Llama with a norm on each query and key head.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_qwen3(ConfigFields& f, ModelConfig& m) {
  m.qk_norm = QueryKeyNorm::kHead;
  llama_describe_shared(f, m, {.head_size = 128, .has_local_layers = true});
  describe_rope(f, m.rope_base[0], 10000);
  f.constant("attention_bias", false);
  qwen2_describe_windows(f, m);
}

}  // namespace

Architecture qwen3_architecture() {
  Architecture result = {
      "qwen3", "Qwen3ForCausalLM", describe_qwen3, llama_tensors,
      GgufForm{.name = "qwen3", .activation = Activation::kSwiGlu, .ollama_splitting = "qwen2"}};
  result.class_stem = "Qwen3";
  return result;
}

}  // namespace tapeformer
