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

std::vector<Key> keys_of(Config& config);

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
