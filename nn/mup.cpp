#include "nn/mup.h"

#include <cmath>

namespace tapeformer {
namespace {

// Both of its sides grow with the width.
bool is_hidden_matrix(const ParameterSpec& spec) {
  return spec.group == ParameterGroup::kMatrix || spec.name == "head.transform.weight" ||
         spec.name == "head.pooler.weight";
}

// The variance that muP wants, over that which the init gave. `xavier` and `fan_in` already shrink
// with the width, which is right for hidden matrices, and has to be undone for the head.
float variance_factor(const ModelConfig& config, const ParameterSpec& spec) {
  const float m = width_ratio(config);
  const bool shrinks = (config.init == InitScheme::kXavier || config.init == InitScheme::kFanIn) &&
                       spec.name != "head.pooler.weight" && spec.name != "head.output.weight";
  if (is_hidden_matrix(spec)) return shrinks ? 1 : 1 / m;
  if (!shrinks) return 1;
  if (spec.group == ParameterGroup::kHead && config.init == InitScheme::kXavier) {
    const auto inputs = static_cast<float>(config.width),
               outputs = static_cast<float>(spec.shape[0]);
    return (inputs + outputs) / (inputs / m + outputs);
  }
  const bool is_tied = spec.group == ParameterGroup::kEmbedding && config.tie_embeddings;
  return spec.group == ParameterGroup::kHead || is_tied ? m : 1;
}

}  // namespace

void scale_for_width(const ModelConfig& config, ParameterSpec& spec) {
  if (is_hidden_matrix(spec)) spec.width_ratio = width_ratio(config);
  for (ParameterSpec::Part& part : spec.parts) {
    if (part.init.kind != Init::kConstant)
      part.init.scale *= std::sqrt(variance_factor(config, spec));
  }
}

}  // namespace tapeformer
