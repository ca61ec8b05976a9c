#include "nn/own_keys.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "core/check.h"
#include "nn/config.h"

namespace tapeformer {
namespace {

struct KeyRegistry {
  std::mutex mutex;
  std::map<KeyOwner, std::map<std::string, std::vector<OwnKey>>> keys;
  std::map<KeyOwner, std::map<std::string, std::string>> versions;
};

thread_local KeyReads* open_key_reads = nullptr;

KeyRegistry& key_registry() {
  static KeyRegistry instance;
  return instance;
}

}  // namespace

KeyReads::KeyReads() : outer_(std::exchange(open_key_reads, this)) {}

KeyReads::~KeyReads() { open_key_reads = outer_; }

void note_key_read(const std::string& name) {
  if (open_key_reads != nullptr) open_key_reads->insert(name);
}

bool is_own_key_name(const std::string& name) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz_0123456789";
  return !name.empty() && name[0] >= 'a' && name.find_first_not_of(kLetters) == std::string::npos;
}

void declare_keys(KeyOwner owner, const std::string& name, std::vector<OwnKey> keys) {
  for (const OwnKey& key : keys) {
    if (!is_own_key_name(key.name)) {
      refuse("'{}' cannot have a key '{}'. Name it in lower case, with digits and _ if you like",
             name, key.name);
    }
    if (std::ranges::count(keys, key.name, &OwnKey::name) > 1)
      refuse("'{}' declares the key '{}' twice", name, key.name);
  }
  const std::lock_guard lock(key_registry().mutex);
  key_registry().keys[owner][name] = std::move(keys);
}

std::map<std::string, std::vector<OwnKey>> declared_keys(KeyOwner owner) {
  const std::lock_guard lock(key_registry().mutex);
  return key_registry().keys[owner];
}

void declare_version(KeyOwner owner, const std::string& name, const std::string& version) {
  const std::lock_guard lock(key_registry().mutex);
  key_registry().versions[owner][name] = version;
}

std::string declared_version(KeyOwner owner, const std::string& name) {
  const std::lock_guard lock(key_registry().mutex);
  return key_registry().versions[owner][name];
}

OwnKeys with_defaults(OwnKeys values, KeyOwner owner, const std::string& name) {
  const std::string section = owner == KeyOwner::kBlock ? "model" : "objective";
  const std::string choice = section + (owner == KeyOwner::kBlock ? ".block" : ".kind");
  auto declared = declared_keys(owner);
  for (const OwnKey& key : declared[name]) {
    if (key.required && !values.contains(key.name)) {
      throw ConfigError({choice}, fmt::format("{}: {} needs {}.{}, which has no default", choice,
                                              name, section, key.name));
    }
    values.emplace(key.name, key.default_value);
  }
  return values;
}

}  // namespace tapeformer
