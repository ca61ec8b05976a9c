#pragma once

#include "train/config/config.h"
#include "train/config/config_value.h"

namespace tapeformer {

// One key, bound to its field in a Config. Parsing, dumping, hints, the check on resuming and the
// reference page all come from the list of these.
struct Key {
  std::string name, accepts, meaning;
  bool fixed = false;  // a resumed run cannot change it
  std::function<void(const RawValue&)> read;
  std::function<std::string()> write;  // as YAML
  bool is_text = false;                // see Codec
};

// The built-in keys, with those of the block and the objective that `config` has chosen.
std::vector<Key> keys_of(Config& config);
std::vector<Key> built_in_keys_of(Config& config);
// The built-in keys and those of everything that is registered. They cannot be read or written.
std::vector<Key> all_keys();

// Reads the setting's value into `key`, and notes where it was set.
void apply_setting(const Setting& setting, const Key& key, Config& config);

// As YAML. It is "null" for a key of a block or an objective that `config` has not chosen.
std::string value_of(const Config& config, const std::string& key);

struct Difference {
  std::string key, before, after;
  bool fixed;
};
std::vector<Difference> differences(const Config& before, const Config& after);

constexpr int64_t kLargestConfigFile = 64 << 20;  // in bytes

// Every key, as YAML that loads back to the same config. Throws an InputError if that is too large.
std::string to_yaml(const Config& config);

// The Markdown of docs/config.md.
std::string config_reference();

}  // namespace tapeformer
