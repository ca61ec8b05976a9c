// The first GPT: GPT-2's block under Post-Norm.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_gpt1(ConfigFields& f, ModelConfig& m) {
  m.norm_placement = NormPlacement::kPost;
  gpt2_describe_shared(f, m);
  f.size("n_positions", m.context, 512);
  f.activation("afn", m.activation, "gelu",
               {{"gelu", Activation::kGeluTanh}, {"relu", Activation::kRelu}});
}

}  // namespace

Architecture openai_gpt_architecture() {
  Architecture result = {"openai-gpt", "OpenAIGPTLMHeadModel", describe_gpt1,
                         [](const ModelConfig&, const Json&) {
                           return gpt2_tensors_with("tokens_embed", "positions_embed");
                         }};
  result.redundant.emplace_back(".attn.bias");  // its causal mask
  return result;
}

}  // namespace tapeformer
