#include "train/engine/initial_model.h"

#include <algorithm>

#include "core/backend.h"
#include "core/check.h"
#include "train/io/progress.h"
#include "train/models/factory.h"
#include "train/models/fine_tuning.h"
#include "train/models/loading.h"

namespace tapeformer {
namespace {

bool only_adapters_learn(const Transformer& model) {
  return std::ranges::all_of(model.parameters().all(), [](const Parameter& parameter) {
    return parameter.frozen() || is_adapter(parameter.spec().name);
  });
}

void check_room_for_a_copy(const Transformer& model) {
  constexpr double kGibibyte = 1 << 30;
  const auto bytes = static_cast<double>(4 * model.parameters().count());
  const auto limit = static_cast<double>(backend().memory_bytes());
  // Beside the weights of both, a step has the gradients, and two moments for each.
  const double needed = 2 * bytes + 12 * static_cast<double>(model.parameters().count_trainable());
  if (needed <= limit) return;
  refuse(
      "the objective reads the model as it was before training, and with that second copy the "
      "weights and the optimizer need {:.1f} GiB of the {:.1f} that there are. Set lora.rank, "
      "which "
      "needs no copy",
      needed / kGibibyte, limit / kGibibyte);
}

std::unique_ptr<Transformer> make_initial(Config config) {
  const Silence as_the_run_has_said_it(true);
  config.lora = {};
  config.train.freeze.clear();
  std::unique_ptr<Transformer> model = make_model(config);
  model->parameters().initialize(config.seed);
  if (!config.init_from.empty()) take_weights(open_to_fine_tune(config), *model);
  return model;
}

}  // namespace

ConstantModel initial_model(const Task& task, const Transformer& model) {
  if (only_adapters_learn(model)) return {&model, true};
  TaskSetup::Shared& shared = *task.setup().shared;
  if (shared.initial) return {shared.initial.get()};
  check_room_for_a_copy(model);
  const Config& config = task.setup().config;
  std::unique_ptr<Transformer> initial = make_initial(config);
  // Weights that are drawn from the seed may round otherwise on another machine.
  if (!config.init_from.empty()) {
    const uint32_t sum = checksum(bytes_of(initial->parameters().values().floats()));
    if (shared.initial_checksum.value_or(sum) != sum) {
      refuse(
          "objective.kind: {} compares with the model of init_from, but {} has changed since the "
          "run began. Restore it, or start a new run",
          task.setup().kind->name, config.init_from.front().string());
    }
    shared.initial_checksum = sum;
  }
  shared.initial = std::move(initial);
  return {shared.initial.get()};
}

Batch batch_for(const Task& task, const Transformer& model, std::span<const Example> examples,
                const Hooks* hooks) {
  Batch batch = collate(examples);
  batch.input.hooks = hooks;
  batch.initial = [&task, &model] { return initial_model(task, model); };
  return batch;
}

}  // namespace tapeformer
