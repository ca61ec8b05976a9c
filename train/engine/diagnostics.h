#pragma once

#include <array>
#include <cmath>

#include "train/engine/trainer.h"

namespace tapeformer {

// What is measured in each layer. docs/lab.md defines them.
enum LayerMeasure {
  kStreamRms,
  kBranchRatio,
  kGradientNorm,
  kUpdateRatio,
  kLargestLogit,
  kEntropy,
  kWeightNorm,
  kTokenSimilarity,
  kLayerMeasures,
};

struct MeasureName {
  const char* key;
  const char* title;
};
constexpr std::array<MeasureName, kLayerMeasures> kMeasureNames = {{
    {"stream_rms", "Stream RMS"},
    {"branch_ratio", "Branch-to-stream ratio"},
    {"grad_norm", "Gradient norm"},
    {"update_ratio", "Update-to-weight ratio"},
    {"max_attention_logit", "Largest attention logit"},
    {"attention_entropy", "Attention entropy (nats)"},
    {"weight_norm", "Weight norm"},
    {"token_similarity", "Token similarity"},
}};

// One line of diagnostics.jsonl.
struct Diagnostics {
  int64_t step = 0;
  std::array<std::vector<double>, kLayerMeasures> layers;
  double log_z = 0;
  double output_change = 0;
  double total_weight_norm = 0;
  std::vector<std::vector<double>> expert_load;  // by layer: each expert's share of the assignments
  double sharpness = NAN, adam_sharpness = NAN;  // with diagnostics.sharpness
};

// Takes a training step while watching its forward pass. The weights get the same bits as without.
// `output_change` is left to the caller.
StepResult diagnosed_step(Trainer& trainer, const Transformer& model,
                          std::span<const Example> examples, Diagnostics& diagnostics,
                          Hooks hooks = {});

// The f32 logits at up to 16 places of one example: what `output_change` compares over time.
std::vector<float> sample_logits(const Transformer& model, const Example& example);
double rms_difference(const std::vector<float>& a, const std::vector<float>& b);

}  // namespace tapeformer
