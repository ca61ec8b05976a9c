#include "train/config/config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>

#include "core/check.h"
#include "train/config/own_key_table.h"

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
    check_own_keys(*this);
  } catch (const ConfigError& error) {
    refuse_keys(error.keys(), error.what());
  }
  if ((model.base_width || model.base_layers) && optimizer.name == OptimizerKind::kSgd) {
    refuse_keys({"model.base_width", "model.base_layers", "optimizer.name"},
                "model.base_width and model.base_layers have no rule for optimizer.name: sgd. Use "
                "adam, adamw or muon");
  }
  if (train.qk_clip > 0 && model.normalises_queries()) {
    refuse_keys(
        {"optimizer.qk_clip", "model.qk_norm", "model.norm_placement"},
        "optimizer.qk_clip shrinks queries and keys, which the norms of model.qk_norm or of "
        "model.norm_placement: hybrid would undo. Use one or the other");
  }
  if (diagnostics.sharpness && diagnostics.every == 0) {
    refuse_keys({"diagnostics.sharpness", "diagnostics.every"},
                "diagnostics.sharpness is measured with the other diagnostics, which are off. Set "
                "diagnostics.every above 0");
  }
  if (diagnostics.sharpness && model.experts > 1) {
    refuse_keys({"diagnostics.sharpness", "model.experts"},
                "diagnostics.sharpness cannot be measured with model.experts: the gradient jumps "
                "wherever a token changes its expert. Turn it off");
  }
}

std::filesystem::path cache_root(const DataConfig& config) {
  if (!config.cache_folder.empty()) return config.cache_folder.front();
  for (const auto& [variable, below] :
       {std::pair("XDG_CACHE_HOME", "tapeformer"), {"HOME", ".cache/tapeformer"}}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0') return std::filesystem::path(folder) / below;
  }
  return ".cache/tapeformer";
}

}  // namespace tapeformer
