#include "train/lab/sweep_sizes.h"

#include <cmath>

#include "core/check.h"
#include "train/config/config_keys.h"
#include "train/io/progress.h"
#include "train/models/factory.h"
#include "train/models/resolve.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

int64_t parameters_of(const Config& config) { return make_model(config)->parameters().count(); }

// The multiple of `unit` whose count is nearest to `target`. Counts must not fall as it grows.
int64_t nearest_multiple(int64_t unit, int64_t target,
                         const std::function<int64_t(int64_t)>& count) {
  constexpr int64_t kLargest = 1 << 19;
  int64_t low = 1, high = 2;
  while (high * unit < kLargest && count(high * unit) < target) low = std::exchange(high, 2 * high);
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (count(middle * unit) < target ? low : high) = middle;
  }
  return unit * (target - count(low * unit) <= count(high * unit) - target ? low : high);
}

// Each head gets an even size, as RoPE needs. The FFN makes up what such steps leave.
Config with_parameters(Config config, int64_t target) {
  ModelConfig& model = config.model;
  if (model.ffn_width != 0) model.ffn_width.reset();
  model.width = nearest_multiple(2 * model.heads, target, [&](int64_t width) {
    model.width = width;
    return parameters_of(config);
  });
  if (model.ffn_width == 0) return config;
  Config tuned = config;
  const auto with_ffn = [&](int64_t width) {
    tuned.model.ffn_width = width;
    return parameters_of(tuned);
  };
  // A block of the user's may have no use for the key.
  if (with_ffn(model.inner_width() + 1) != parameters_of(config))
    model.ffn_width = nearest_multiple(2, target, with_ffn);
  return config;
}

}  // namespace

void give_equal_parameters(SweepPlan& plan) {
  const int64_t target = plan.parameters.value();
  const Silence cells_will_say_it(true);
  std::map<std::string, std::optional<int64_t>> vocabularies;  // each takes reading the data
  std::map<std::string, ModelConfig> sized;
  for (SweepCell& cell : plan.cells) {
    Request& request = cell.config;
    if (!request.init_from.empty())
      refuse("a sweep's parameters cannot resize the model of init_from. Remove one of the two");
    request.model.width = 2 * request.model.heads;  // so that it is valid
    for (const char* key : {"model.width", "model.layers", "model.heads"}) {
      request.given.insert(key);  // a time budget chooses the sizes that are left open
      request.origins.emplace(key, "the sweep's parameters");
    }
    const std::string data = to_yaml({.data = request.data, .objective = request.objective});
    const auto [entry, is_new] =
        sized.try_emplace(data + to_yaml({.model = request.model, .lora = request.lora}));
    if (is_new) {
      Request shape = request;
      std::optional<int64_t>& vocabulary = vocabularies[task_kind(request).name + data];
      if (vocabulary || !request.data.path.empty()) shape.model.vocab_size = vocabulary;
      const Config config = with_parameters(resolve_shape(shape), target);
      vocabulary = config.model.vocab_size;
      if (const int64_t count = parameters_of(config);
          std::abs(count - target) > 3 * target / 100) {
        refuse(
            "the nearest that {} comes to the sweep's {} parameters is {}. Ask for more, or give "
            "it fewer layers or heads",
            cell.folder, with_commas(target), with_commas(count));
      }
      entry->second = config.model;
    }
    request.model.width = entry->second.width;
    request.model.ffn_width = entry->second.ffn_width;
  }
}

}  // namespace tapeformer
