#include "train/models/factory.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>

#include "train/config/config_value.h"
#include "train/tasks/kinds.h"

namespace tapeformer {
namespace {

// A pattern names a parameter, or a module that holds it.
bool covers(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
}

// A target may also leave out the start of a name.
std::unique_ptr<Transformer> make_with_adapters(const Config& config) {
  const auto layers = std::make_shared<std::vector<std::string>>();
  const auto names = [](const std::string& target, const std::string& layer) {
    return covers(target, layer) || covers("*." + target, layer);
  };
  Adapters adapters{config.lora.rank, static_cast<float>(config.lora.scale())};
  adapters.chosen = [=, targets = config.lora.targets](const std::string& layer) {
    layers->push_back(layer);
    return std::ranges::any_of(targets,
                               [&](const std::string& target) { return names(target, layer); });
  };
  auto model = std::make_unique<Transformer>(config.model, task_kind(config).head, adapters);
  for (const std::string& target : config.lora.targets) {
    if (std::ranges::any_of(*layers,
                            [&](const std::string& layer) { return names(target, layer); }))
      continue;
    layers->resize(std::min<size_t>(layers->size(), 4));
    config.refuse_keys(
        {"lora.targets"},
        fmt::format("lora.targets: '{}' names no linear layer. The first are {}. Q, K "
                    "and V are one layer, and so are an FFN's gate and up",
                    target, fmt::join(*layers, ", ")));
  }
  model->parameters().freeze([&](const ParameterSpec& spec) {
    return !is_adapter(spec.name) && (config.model.labels.empty() || !covers("head", spec.name));
  });
  return model;
}

void apply_freeze(const Config& config, Parameters& parameters) {
  for (const std::string& pattern : config.train.freeze) {
    bool found = false;
    parameters.freeze([&](const ParameterSpec& spec) {
      const bool chosen = covers(pattern, spec.name);
      found |= chosen;
      return chosen;
    });
    if (found) continue;
    std::vector<std::string> names;
    for (const Parameter& parameter : parameters.all()) names.push_back(parameter.spec().name);
    config.refuse_keys({"train.freeze"},
                       fmt::format("train.freeze: '{}' matches no parameter.{} 'tapeformer info "
                                   "CONFIG --parameters' lists their names",
                                   pattern, suggestion(pattern, names)));
  }
  if (parameters.trainable_size() == 0) {
    config.refuse_keys({"train.freeze"}, "train.freeze leaves no parameter to train");
  }
}

}  // namespace

std::unique_ptr<Transformer> make_model(const Config& config) {
  try {
    auto model = config.lora.rank > 0
                     ? make_with_adapters(config)
                     : std::make_unique<Transformer>(config.model, task_kind(config).head);
    apply_freeze(config, model->parameters());
    return model;
  } catch (const ConfigError& error) {
    config.refuse_keys(error.keys(), error.what());
  }
}

void merge_adapters(const Transformer& adapted, double scale, Transformer& plain) {
  plain.parameters().allocate();
  for (const Parameter& parameter : plain.parameters().all()) {
    const std::string& name = parameter.spec().name;
    const std::string layer = name.substr(0, name.rfind('.'));
    const auto find = [&](const std::string& wanted) {
      return adapted.parameters().find(wanted).var();
    };
    Var values = find(name);
    if (name.ends_with(".weight") && find(layer + ".lora_a"))
      values = values +
               matmul(find(layer + ".lora_b"), find(layer + ".lora_a")) * static_cast<float>(scale);
    std::ranges::copy(values.value().floats(), parameter.var().value().mutable_floats().begin());
  }
}

}  // namespace tapeformer
