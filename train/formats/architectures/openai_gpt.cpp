// The first GPT: GPT-2's block under Post-Norm.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_gpt1(ConfigFields& f, ModelConfig& m) {
  m.norm_placement = NormPlacement::kPost;
  gpt2_describe_shared(f, m);
  f.size("n_positions", m.context, 512);
  f.synonym("max_position_embeddings", "n_positions", m.context);
  f.activation("afn", m.activation, "gelu",
               {{"gelu", Activation::kGeluTanh}, {"relu", Activation::kRelu}});
}

}  // namespace

Architecture openai_gpt_architecture() {
  return {"openai-gpt", "OpenAIGPTLMHeadModel", describe_gpt1, [](const ModelConfig&, const Json&) {
            return gpt2_tensors_with("tokens_embed", "positions_embed");
          }};
}

}  // namespace tapeformer
