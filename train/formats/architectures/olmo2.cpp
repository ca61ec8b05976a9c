// OLMo 2: Llama with its norms on each sub-layer's output, and on the whole queries and keys.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_olmo2(ConfigFields& f, ModelConfig& m) {
  m.norm_placement = NormPlacement::kOutput;
  m.qk_norm = QueryKeyNorm::kFull;
  llama_describe_shared(f, m, {.norm_eps = 1e-5});
  describe_rope(f, m.rope_base[0], 10000);
  f.constant("attention_bias", false);
}

}  // namespace

Architecture olmo2_architecture() {
  return {"olmo2", "Olmo2ForCausalLM", describe_olmo2, llama_tensors,
          GgufForm{.name = "olmo2",
                   .activation = Activation::kSwiGlu,
                   .derives_head_size = true,
                   .needs_own_head = true}};
}

}  // namespace tapeformer
