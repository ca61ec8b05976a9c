// Writes what another framework needs to repeat a few training steps, and what they gave here:
// trace.json, and each parameter's start value, first gradient and last value as .npy files.
//
//   training_trace FOLDER CONFIG [SET]

#include "core/random.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/io/json.h"
#include "train/io/npy.h"
#include "train/runs/run_setup.h"

namespace tapeformer {
namespace {

void write_trace(const std::filesystem::path& folder, const Request& config) {
  const RunSetup run = set_up_run(config);
  const Parameters& parameters = run.model->parameters();
  const auto write_all = [&](const std::string& role, const Tensor& flat) {
    for (const Parameter& parameter : parameters.all()) {
      write_npy(folder / fmt::format("{}.{}.npy", parameter.spec().name, role),
                flat.view(parameter.offset(), parameter.spec().shape));
    }
  };
  Random random(1);  // zero biases and unit gains would hide mistakes
  for (const Parameter& parameter : parameters.all()) {
    for (float& value : parameter.var().value().mutable_floats()) {
      value += 0.1F * static_cast<float>(random.normal());
    }
  }
  write_all("start", parameters.values());

  Json steps = Json::array();
  for (int64_t step = 1; step <= config.train.steps; ++step) {
    const std::vector<Example> examples = run.training->draw(1, step, config.train.batch_size);
    const StepResult result = run.trainer->step(examples, [&] {
      if (step == 1) write_all("gradient", parameters.gradients());
    });
    Json batch = Json::array();
    for (const Example& example : examples) {
      batch.push_back({{"tokens", example.tokens},
                       {"targets", example.targets},
                       {"source", example.source},
                       {"prefix", example.prefix},
                       {"positions", example.positions},
                       {"span_positions", example.span_positions}});
    }
    steps.push_back({{"batch", batch},
                     {"loss", result.loss},
                     {"balance_loss", result.balance_loss.value_or(0)}});
  }
  write_all("end", parameters.values());
  write_file(folder / "trace.json", steps.dump());
  write_file(folder / "config.yaml", to_yaml(run.config));
}

}  // namespace
}  // namespace tapeformer

int main(int argc, char** argv) {
  try {
    tapeformer::check(argc >= 3, "usage: training_trace FOLDER CONFIG [SET]");
    tapeformer::write_trace(argv[1], tapeformer::load_config(argv[2], {argv + 3, argv + argc}));
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
    return 1;
  }
}
