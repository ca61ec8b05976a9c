// Qwen3: Llama with a norm on each query and key head.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_qwen3(ConfigFields& f, ModelConfig& m) {
  m.qk_norm = QueryKeyNorm::kHead;
  llama_describe_shared(f, m, {.head_size = 128});
  describe_rope(f, m.rope_base[0], 10000);
  f.constant("attention_bias", false);
  f.constant("use_sliding_window", false);
}

}  // namespace

Architecture qwen3_architecture() {
  Architecture result = {"qwen3", "Qwen3ForCausalLM", describe_qwen3, llama_tensors,
                         GgufForm{"qwen3", Activation::kSwiGlu}};
  result.class_stem = "Qwen3";
  return result;
}

}  // namespace tapeformer
