#include "train/config/config.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "train/config/config_keys.h"

namespace tapeformer {
namespace {

// The objectives that a family's masks allow. The first is its default.
std::vector<ObjectiveKind> objectives_of(Family family) {
  using enum ObjectiveKind;
  if (family == Family::kDecoder) return {kNextToken, kPairs};
  if (family == Family::kPrefix) return {kPrefix, kBlankInfilling, kPairs};
  if (family == Family::kEncoder) return {kMasked};
  return {kSpanCorruption, kPairs};
}

}  // namespace

ObjectiveKind Config::objective_kind() const {
  if (objective.kind) return *objective.kind;
  return model.span_positions ? ObjectiveKind::kBlankInfilling : objectives_of(model.family)[0];
}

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
  const ObjectiveKind kind = objective_kind();
  const std::vector<ObjectiveKind> allowed = objectives_of(model.family);
  if (std::ranges::count(allowed, kind) == 0) {
    std::vector<std::string> names;
    names.reserve(allowed.size());
    for (const ObjectiveKind other : allowed) names.push_back(name_of(other));
    refuse_keys(
        {"objective.kind", "model.family"},
        fmt::format("objective.kind: {} does not suit the mask of model.family: {}, which "
                    "trains with {}",
                    name_of(kind), value_of(*this, "model.family"), fmt::join(names, " or ")));
  }
  if (model.span_positions != (kind == ObjectiveKind::kBlankInfilling)) {
    refuse_keys({"objective.kind", "model.span_positions"},
                "objective.kind: blank_infilling and model.span_positions: true go together. "
                "Set both, or neither");
  }
  const int64_t shortest = kind == ObjectiveKind::kNextToken ? 1 : 4;
  if (model.context < shortest) {
    refuse_keys({"model.context"}, fmt::format("objective.kind: {} needs a model.context of at "
                                               "least {}",
                                               name_of(kind), shortest));
  }
}

DType prepare_device(const Config& config) {
  set_thread_count(static_cast<int>(config.train.threads));
  if (config.train.precision == PrecisionChoice::kAuto) {
    return bf16_support() == Bf16Support::kNative ? DType::kBF16 : DType::kF32;
  }
  if (config.train.precision == PrecisionChoice::kF32) return DType::kF32;
  if (bf16_support() == Bf16Support::kNone) {
    config.refuse_keys({"train.precision"},
                       "train.precision: bf16 needs AVX-512 BF16 or AMX instructions, which this "
                       "processor lacks or ONEDNN_MAX_CPU_ISA hides. Use auto or f32, or set "
                       "TAPEFORMER_EMULATE_BF16=1 to get bf16's rounding without its speed");
  }
  return DType::kBF16;
}

}  // namespace tapeformer
