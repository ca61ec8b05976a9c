#pragma once

#include "nn/config.h"
#include "train/formats/known_keys.h"

namespace tapeformer {

// Ties the keys of a config.json to the fields of a ModelConfig, in either direction.
class ConfigFields {
 public:
  using Names = std::vector<std::pair<std::string, Activation>>;

  // Reads from `keys`, which learns of each key that is read.
  explicit ConfigFields(KnownKeys& keys) : read_(&keys) {}
  // Writes into `json`.
  explicit ConfigFields(Json& json) : written_(&json) {}

  bool reading() const { return read_ != nullptr; }
  KnownKeys& keys() const { return *read_; }  // only when reading

  // `fallback` is what transformers assumes where the key is missing or null.
  void size(const char* key, int64_t& field, std::optional<int64_t> fallback = {});
  void size(const char* key, std::optional<int64_t>& field, std::optional<int64_t> fallback = {});
  void number(const char* key, double& field, double fallback);
  void flag(const char* key, bool& field, bool fallback);
  void activation(const char* key, Activation& field, const char* fallback, const Names& names);
  // A setting of which the block supports only `value`. By default that is also its fallback.
  void constant(const char* key, const Json& value, const std::optional<Json>& fallback = {});
  // transformers takes `key` as another name for a size, so the two must agree. It is not written.
  void synonym(const char* key, const char* of, int64_t value);
  // Keys that change nothing that is computed here, or are read in some other way.
  void write_only(const Json& keys);

 private:
  [[noreturn]] void reject(const char* key, const char* wanted) const;

  KnownKeys* read_ = nullptr;
  Json* written_ = nullptr;
};

// The keys that an architecture need not read.
void account_for_harmless_keys(KnownKeys& keys);

// transformers' names for the activations that have no gate.
const ConfigFields::Names& plain_activations();

// n if every n-th layer attends globally and the others locally, and otherwise 0. The config has a
// window for each layer.
int64_t window_period(const ModelConfig& model);

// The four sizes, under the names that most model types give them.
void describe_sizes(ConfigFields& f, ModelConfig& m, int64_t usual_context = 2048);
// For a type that has names of its own for three of them, which transformers maps these to.
void describe_synonyms(ConfigFields& f, const ModelConfig& m, const char* layers, const char* heads,
                       const char* width);

// RoPE's base and, if they are given, Llama 3's scaling and the share that turns. Where a type has
// local and global layers, call it for each kind.
enum class RopeLayers { kAll, kGlobal, kLocal };
struct RopeFields {
  const char* base_key = "rope_theta";  // in transformers 4
  RopeLayers layers = RopeLayers::kAll;
  std::vector<double>* scaling = nullptr;
  double* fraction = nullptr;  // already read from the type's own key
};
void describe_rope(ConfigFields& f, double& base, double fallback, const RopeFields& more = {});

}  // namespace tapeformer
