// Writes a checkpoint whose weights are all far from their init, and whose largest logit is about
// 6. Near the init, a transposed matrix or a missing bias would hardly show.
//
//   shaken_model FILE CONFIG [SET]

#include <cmath>

#include "core/check.h"
#include "core/random.h"
#include "train/config/config_file.h"
#include "train/runs/run_setup.h"

namespace tapeformer {
namespace {

// The parameters that the logits are proportional to.
std::string last_layer(const ModelConfig& model) {
  if (!model.tie_embeddings) return "head.weight";
  if (model.has_head_transform()) return "head.norm.";
  return model.has_final_norm() ? "decoder.final_norm."
                                : fmt::format("decoder.blocks.{}.ffn.norm.", model.layers - 1);
}

void write_model(const std::filesystem::path& file, const Request& config) {
  const RunSetup run = set_up_run(config);
  const Parameters& parameters = run.model->parameters();
  Random random(1);
  for (const Parameter& parameter : parameters.all()) {
    const Shape& shape = parameter.spec().shape;
    const double deviation = shape.rank() == 1 ? 0.15 : 1 / std::sqrt(shape[1]);
    for (float& value : parameter.var().value().mutable_floats())
      value += static_cast<float>(deviation * random.normal());
  }
  float largest = 0;
  const Var logits = (*run.model)(collate(run.training->draw(1, 1, 2)).input);
  for (const float logit : logits.value().floats()) largest = std::max(largest, std::abs(logit));
  for (const Parameter& parameter : parameters.all()) {
    if (!parameter.spec().name.starts_with(last_layer(config.model))) continue;
    for (float& value : parameter.var().value().mutable_floats()) value *= 6 / largest;
  }
  save_checkpoint(file, {run.config, run.task->tokenizer(), {}, run.metadata}, parameters);
}

}  // namespace
}  // namespace tapeformer

int main(int argc, char** argv) {
  try {
    tapeformer::check(argc >= 3, "usage: shaken_model FILE CONFIG [SET]");
    tapeformer::write_model(argv[1], tapeformer::load_config(argv[2], {argv + 3, argv + argc}));
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
    return 1;
  }
}
