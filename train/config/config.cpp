#include "train/config/config.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"

namespace tapeformer {

void Config::refuse_keys(const std::vector<std::string>& keys, const std::string& message) const {
  std::vector<std::string> places;
  for (const std::string& key : keys) {
    const auto found = origins.find(key);
    if (found != origins.end() && std::ranges::count(places, found->second) == 0) {
      places.push_back(found->second);
    }
  }
  refuse("{}{}{}", fmt::join(places, " and "), places.empty() ? "" : ": ", message);
}

void Config::validate() const {
  try {
    model.validate();
  } catch (const ConfigError& error) {
    refuse_keys(error.keys(), error.what());
  }
  if ((model.base_width || model.base_layers) && optimizer.name == OptimizerKind::kSgd) {
    refuse_keys({"model.base_width", "model.base_layers", "optimizer.name"},
                "model.base_width and model.base_layers have no rule for optimizer.name: sgd. Use "
                "adam, adamw or muon");
  }
}

}  // namespace tapeformer
