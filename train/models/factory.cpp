#include "train/models/factory.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "train/config/config_value.h"
#include "train/tasks/task.h"

namespace tapeformer {
namespace {

// A pattern names a parameter, or a module that holds it.
bool covers(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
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
    auto model = std::make_unique<Transformer>(config.model, task_kind(config).head);
    apply_freeze(config, model->parameters());
    return model;
  } catch (const ConfigError& error) {
    config.refuse_keys(error.keys(), error.what());
  }
}

}  // namespace tapeformer
