#pragma once

#include "nn/config.h"
#include "train/io/json.h"

namespace tapeformer {

// Ties the keys of a config.json to the fields of a ModelConfig, in either direction.
class ConfigFields {
 public:
  enum Direction { kRead, kWrite };
  using Names = std::vector<std::pair<std::string, Activation>>;

  ConfigFields(Json& json, Direction direction) : json_(json), reading_(direction == kRead) {}

  bool reading() const { return reading_; }
  const Json& json() const { return json_; }

  // `fallback` is what transformers assumes where the key is missing or null.
  void size(const char* key, int64_t& field, std::optional<int64_t> fallback = {});
  void size(const char* key, std::optional<int64_t>& field, std::optional<int64_t> fallback = {});
  void number(const char* key, double& field, double fallback);
  void flag(const char* key, bool& field, bool fallback);
  void activation(const char* key, Activation& field, const char* fallback, const Names& names);
  // A setting of which the block supports only `value`. By default that is also its fallback.
  void constant(const char* key, const Json& value, const std::optional<Json>& fallback = {});
  // Keys that change nothing that is computed here, or are read in some other way.
  void write_only(const Json& keys);

 private:
  Json& json_;
  bool reading_;
};

// transformers' names for the activations that have no gate.
const ConfigFields::Names& plain_activations();

// n if every n-th layer attends globally and the others locally, and otherwise 0. The config has a
// window for each layer.
int64_t window_period(const ModelConfig& model);

// The four sizes, under the names that most model types give them.
void describe_sizes(ConfigFields& f, ModelConfig& m);

}  // namespace tapeformer
