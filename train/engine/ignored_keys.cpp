#include "train/engine/ignored_keys.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <iterator>
#include <set>

#include "autograd/tape.h"
#include "core/random.h"
#include "nn/promises.h"
#include "nn/stack.h"
#include "train/config/config_file.h"
#include "train/config/config_keys.h"
#include "train/engine/measures.h"

namespace tapeformer {
namespace {

// What a model's blocks do, as numbers that change if anything about them does.
struct Behaviour {
  std::vector<double> start;     // their initial weights
  std::vector<double> function;  // their shapes, and their outputs with made-up weights
};

// Initial weights may be 0 and hide an effect, so the outputs come from other ones.
void observe_stack(const ModelConfig& config, Stack::Role role, Behaviour& seen) {
  Parameters parameters;
  const Stack stack(Module(parameters), parameters, config, role);
  parameters.initialize(0);
  for (const Stack::Layer& layer : stack.layers()) {
    for (const Parameter& parameter : layer.parameters) {
      const Tensor& value = parameter.var().value();
      seen.start.push_back(l2_norm(value));
      seen.function.push_back(static_cast<double>(value.elements()));
      Random random = Random(0).fork(parameter.spec().name);
      const double deviation = 1 / std::sqrt(static_cast<double>(value.columns()));
      const double mean = value.shape().rank() < 2 ? 0.5 : 0;
      for (float& x : value.mutable_floats())
        x = static_cast<float>(mean + deviation * (2 * random.uniform() - 1));
    }
  }
  Hooks hooks;
  hooks.read(stack.layers().back().module.name() + ".output", [&](const Site&, const Var& x) {
    std::ranges::copy(x.value().floats(), std::back_inserter(seen.function));
  });
  const Var x(Random(1).normal({1, std::min<int64_t>(config.context, 8), config.width}));
  AuxiliaryLosses losses{1};
  stack.run_blocks(x, {},
                   {.memory = x,
                    .dropout_keys = Tensor::from_ints({1, 2}, {1, 2}),
                    .auxiliary = &losses,
                    .hooks = &hooks});
  for (const auto& [name, total] : losses.totals) seen.function.push_back(total);
}

Behaviour behaviour_of(ModelConfig config) {
  const NoTape no_tape;
  const Precision exact(DType::kF32);
  Behaviour seen;
  observe_stack(config, config.family == Family::kEncoder ? Stack::kEncoder : Stack::kDecoder,
                seen);
  config.positions = config.encoder_positions.value_or(config.positions);
  if (config.family == Family::kEncoderDecoder) observe_stack(config, Stack::kEncoder, seen);
  return seen;
}

// The model with one key back at its default.
ModelConfig without_key(const ModelConfig& model, const std::string& name) {
  Config plain{.model = {.block = model.block}}, result{.model = model};
  const std::string yaml = fmt::format("{}: {}", name, value_of(plain, name));
  for (const Key& key : built_in_keys_of(result)) {
    if (key.name == name) key.read(parse_settings(yaml, "the default", {}).at(0).value);
  }
  result.model.keys.erase(name.substr(name.find('.') + 1));
  return result.model;
}

// Those of `keys` that the block ignores. A built-in key counts only if it would change the
// library's own Block here: model.rope_base, say, means nothing without RoPE.
std::vector<std::string> ignored_among(std::vector<std::string> keys, ModelConfig model) {
  if (std::ranges::max(model.window) > 0) model.window = {3};  // shorter than the trial's input
  const KeyReads reads;
  const Behaviour own = behaviour_of(model);
  const auto is_used = [&](const std::string& key) {
    const std::string name = key.substr(key.find('.') + 1);
    if (reads.contains(name)) return true;
    try {
      const Behaviour other = behaviour_of(without_key(model, key));
      if (other.function != own.function) return true;
      if (model.keys.contains(name)) return other.start != own.start;
      ModelConfig usual = model;
      usual.block = ModelConfig().block;
      const Behaviour with = behaviour_of(usual), without = behaviour_of(without_key(usual, key));
      return with.function == without.function &&
             (with.start == without.start || other.start != own.start);
    } catch (const std::exception&) {
      return true;  // it cannot do without the key
    }
  };
  std::erase_if(keys, is_used);
  return keys;
}

std::vector<std::string> keys_off_their_defaults(const Config& config) {
  // Every model has these, or they act outside the blocks too.
  const std::set<std::string> general = {"family", "layers",     "encoder_layers",  "heads",
                                         "width",  "context",    "encoder_context", "block",
                                         "labels", "vocab_size", "norm_eps",        "norm",
                                         "bias",   "init",       "dropout"};
  std::vector<std::string> keys;
  Config plain;
  for (const Key& key : built_in_keys_of(plain)) {
    if (key.name.starts_with("model.") && config.init_from.empty() &&
        !general.contains(key.name.substr(6)) && key.write() != value_of(config, key.name))
      keys.push_back(key.name);
  }
  auto declared = declared_keys(KeyOwner::kBlock);
  for (const OwnKey& key : declared[config.model.block]) {
    const auto given = config.model.keys.find(key.name);
    if (given != config.model.keys.end() && given->second != key.default_value)
      keys.push_back("model." + key.name);
  }
  return keys;
}

}  // namespace

// A miniature clears nearly every key in a few milliseconds. Only the model's real size convicts.
void check_no_block_key_is_ignored(const Config& config) {
  std::vector<std::string> keys = keys_off_their_defaults(config);
  const auto narrow_down = [&](const ModelConfig& model) {
    try {
      if (!keys.empty()) keys = ignored_among(keys, model);
      return true;
    } catch (const std::exception&) {
      return false;  // the block cannot run at this size
    }
  };
  narrow_down(miniature(config.model));
  if (!narrow_down(config.model) || keys.empty()) return;
  std::vector<std::string> settings;
  settings.reserve(keys.size());
  for (const std::string& key : keys)
    settings.push_back(fmt::format("{}: {}", key, value_of(config, key)));
  config.refuse_keys(
      keys, fmt::format("the block '{}' ignores {}. Leave that at its default, or use it in the "
                        "block. Block, Residual, Attention, Rope, FeedForward and Experts each "
                        "apply their own keys",
                        config.model.block, fmt::join(settings, ", ")));
}

}  // namespace tapeformer
