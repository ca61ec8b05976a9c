// Qwen2: Llama with biases on Q, K and V.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_qwen2(ConfigFields& f, ModelConfig& m) {
  llama_describe_shared(f, m, {});
  m.qkv_bias = true;
  describe_rope(f, m.rope_base[0], 10000);
  f.constant("use_sliding_window", false);
}

}  // namespace

Architecture qwen2_architecture() {
  Architecture result = {
      "qwen2", "Qwen2ForCausalLM", describe_qwen2, llama_tensors,
      GgufForm{"qwen2", Activation::kSwiGlu, [](const ModelConfig&) { return true; }}};
  result.class_stem = "Qwen2";
  return result;
}

}  // namespace tapeformer
