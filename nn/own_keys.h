#pragma once

// The config keys that a block or an objective brings with it, such as model.kv_rank.

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "core/error.h"

namespace tapeformer {

// Declares one key, as in {"kv_rank", 32} or {"beta", 0.1}. The default gives it its type.
struct OwnKey {
  using Value = std::variant<bool, int64_t, double, std::string, std::filesystem::path>;

  std::string name;  // without "model." or "objective."
  Value default_value;
  bool required = false;  // then the default gives only the type
};

// Collects the names of the keys that are read on its thread while it lives. That is how a run
// learns that a key is in use.
class KeyReads : public std::set<std::string> {
 public:
  KeyReads();
  ~KeyReads();
  KeyReads(const KeyReads&) = delete;
  KeyReads& operator=(const KeyReads&) = delete;

 private:
  KeyReads* outer_;
};
void note_key_read(const std::string& name);

// The values of such keys, by name.
class OwnKeys : public std::map<std::string, OwnKey::Value> {
 public:
  using map::map;

  // T is bool, int64_t, double, std::string or std::filesystem::path, as the key was declared.
  template <typename T>
  const T& get(const std::string& name) const {
    note_key_read(name);
    const auto found = find(name);
    const T* value = found == end() ? nullptr : std::get_if<T>(&found->second);
    if (value == nullptr) throw Error("no key '" + name + "' was declared with this type");
    return *value;
  }
};

// Whose keys they are: a block's stand under `model`, and an objective's under `objective`.
enum class KeyOwner { kBlock, kObjective };

// Whether it has only lower-case letters, digits and _, and starts with a letter.
bool is_own_key_name(const std::string& name);

// Records the keys of the block or objective `name`. Registering either of them calls this.
void declare_keys(KeyOwner owner, const std::string& name, std::vector<OwnKey> keys);

// The keys of each block, or of each objective, that has been registered.
std::map<std::string, std::vector<OwnKey>> declared_keys(KeyOwner owner);

// The version of the code of the block or objective `name`; empty if it gave none. A run records
// it, and continues only with the same one.
void declare_version(KeyOwner owner, const std::string& name, const std::string& version);
std::string declared_version(KeyOwner owner, const std::string& name);

// `values`, with the default of each key of `name` that they lack. Throws a ConfigError if they
// lack a required one.
OwnKeys with_defaults(OwnKeys values, KeyOwner owner, const std::string& name);

}  // namespace tapeformer
