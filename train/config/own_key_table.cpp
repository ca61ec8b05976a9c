#include "train/config/own_key_table.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/check.h"

namespace tapeformer {
namespace {

constexpr std::array kOwners = {KeyOwner::kBlock, KeyOwner::kObjective};

std::string prefix_of(KeyOwner owner) {
  return owner == KeyOwner::kBlock ? "model." : "objective.";
}

std::string choice_of(KeyOwner owner, const std::string& name) {
  return (owner == KeyOwner::kBlock ? "model.block: " : "objective.kind: ") + name;
}

std::string chosen(const Config& config, KeyOwner owner) {
  return owner == KeyOwner::kBlock ? config.model.block : config.objective.kind.value_or("");
}

// The declaration of `key`, such as model.kv_rank, by the block or objective `name`.
std::optional<OwnKey> declaration(KeyOwner owner, const std::string& name, const std::string& key) {
  auto declared = declared_keys(owner);
  for (const OwnKey& candidate : declared[name]) {
    if (prefix_of(owner) + candidate.name == key) return candidate;
  }
  return std::nullopt;
}

OwnKeys& values_of(Config& config, KeyOwner owner) {
  return owner == KeyOwner::kBlock ? config.model.keys : config.objective.keys;
}

Codec<bool> codec_like(bool /*value*/) { return boolean(); }
Codec<int64_t> codec_like(int64_t /*value*/) {
  return integer(-1'000'000'000'000, 1'000'000'000'000);
}
Codec<double> codec_like(double /*value*/) { return number(-INFINITY, INFINITY); }
Codec<std::string> codec_like(const std::string& /*value*/) { return text(); }
Codec<std::filesystem::path> codec_like(const std::filesystem::path& /*value*/) { return path(); }

// For a key whose owner is missing: the first type that would write its value back as it stands.
OwnKey::Value type_of(const RawValue& raw) {
  const auto suits = [&](const auto& type) {
    try {
      return codec_like(type).write(codec_like(type).read(raw)) == raw.items.at(0);
    } catch (const InputError&) {
      return false;
    }
  };
  if (suits(false)) return false;
  if (suits(int64_t{0})) return int64_t{0};
  if (suits(0.0)) return 0.0;
  return std::string();
}

// `null` brings the default back.
Key table_row(KeyOwner owner, OwnKeys& values, const OwnKey& key) {
  const auto row = [&]<typename T>(const T& type) {
    const Codec<T> codec = codec_like(type);
    const auto read = [&values, codec, key](const RawValue& raw) {
      values[key.name] = raw.is_null() ? key.default_value : codec.read(raw);
      if (raw.is_null() && key.required) values.erase(key.name);
    };
    const auto write = [&values, key]() -> std::string {
      if (key.required && !values.contains(key.name)) return "null";
      const OwnKey::Value& value = values.contains(key.name) ? values[key.name] : key.default_value;
      if (value == OwnKey::Value(std::filesystem::path())) return "null";
      return std::visit([](const auto& held) { return codec_like(held).write(held); }, value);
    };
    return Key{prefix_of(owner) + key.name, codec.accepts, "", true, read, write, codec.is_text};
  };
  return std::visit(row, key.default_value);
}

}  // namespace

std::vector<Key> own_keys_of(Config& config) {
  std::vector<Key> rows;
  for (const KeyOwner owner : kOwners) {
    std::map<std::string, OwnKey> keys;  // sorted, so that a stored config is written as it was
    OwnKeys& values = values_of(config, owner);
    for (const auto& [name, value] : values) keys[name] = {name, value};
    auto declared = declared_keys(owner);
    for (const OwnKey& key : declared[chosen(config, owner)]) keys[key.name] = key;
    for (const auto& [name, key] : keys) rows.push_back(table_row(owner, values, key));
  }
  return rows;
}

std::vector<Key> registered_keys() {
  std::vector<Key> rows;
  OwnKeys unused;
  for (const KeyOwner owner : kOwners) {
    for (const auto& [name, keys] : declared_keys(owner)) {
      for (const OwnKey& key : keys) rows.push_back(table_row(owner, unused, key));
    }
  }
  return rows;
}

std::vector<std::string> owners_of(const std::string& name) {
  std::vector<std::string> choices;
  for (const KeyOwner owner : kOwners) {
    for (const auto& [candidate, keys] : declared_keys(owner)) {
      if (declaration(owner, candidate, name)) choices.push_back(choice_of(owner, candidate));
    }
  }
  return choices;
}

void check_own_key_names(KeyOwner owner, const std::string& name, const std::vector<OwnKey>& keys) {
  Config plain;
  const std::vector<Key> built_in = built_in_keys_of(plain);
  for (const OwnKey& key : keys) {
    if (std::ranges::count(built_in, prefix_of(owner) + key.name, &Key::name) > 0) {
      refuse("'{}' cannot have a key '{}', since {}{} is built in. Read that one, or rename yours",
             name, key.name, prefix_of(owner), key.name);
    }
  }
}

Owners owners_in(const Config& config) {
  Owners owners;
  for (const KeyOwner owner : kOwners) owners[owner] = chosen(config, owner);
  return owners;
}

void drop_keys_of_replaced(const Owners& before, Config& config) {
  for (const KeyOwner owner : kOwners) {
    if (before.at(owner) == chosen(config, owner)) continue;
    values_of(config, owner).clear();
    std::erase_if(config.own_settings, [&](const Setting& setting) {
      return declaration(owner, before.at(owner), setting.key) &&
             !declaration(owner, chosen(config, owner), setting.key);
    });
  }
}

void bind_own_keys(Config& config) {
  for (const KeyOwner owner : kOwners) {
    const std::vector<OwnKey> keys = declared_keys(owner)[chosen(config, owner)];
    check_own_key_names(owner, chosen(config, owner), keys);
    for (const OwnKey& key : keys) {
      if (!key.required) values_of(config, owner).emplace(key.name, key.default_value);
      const Key row = table_row(owner, values_of(config, owner), key);
      for (const Setting& setting : config.own_settings) {
        if (setting.key == row.name) apply_setting(setting, row, config);
      }
    }
  }
}

bool restore_own_key(const Setting& setting, Config& config) {
  for (const KeyOwner owner : kOwners) {
    if (!setting.key.starts_with(prefix_of(owner))) continue;
    const std::string name = setting.key.substr(prefix_of(owner).size());
    if (!is_own_key_name(name)) return false;
    const OwnKey key = declaration(owner, chosen(config, owner), setting.key)
                           .value_or(OwnKey{name, type_of(setting.value), true});
    apply_setting(setting, table_row(owner, values_of(config, owner), key), config);
    return true;
  }
  return false;
}

void check_own_keys(const Config& config) {
  for (const KeyOwner owner : kOwners) {
    for (const Setting& setting : config.own_settings) {
      if (!setting.key.starts_with(prefix_of(owner)) || setting.value.is_null() ||
          declaration(owner, chosen(config, owner), setting.key))
        continue;
      refuse("{}: {} is a key only under {}", setting.origin, setting.key,
             fmt::join(owners_of(setting.key), " or "));
    }
    const OwnKeys& values = owner == KeyOwner::kBlock ? config.model.keys : config.objective.keys;
    with_defaults(values, owner, chosen(config, owner));
  }
}

std::string advice_on_missing_owner(const std::string& key, const Config& config) {
  const Config plain;
  for (const KeyOwner owner : kOwners) {
    const std::string name = chosen(config, owner);
    if (key.starts_with(prefix_of(owner)) && name != chosen(plain, owner) &&
        !declared_keys(owner).contains(name))
      return fmt::format(". If it belongs to {}, register that first", choice_of(owner, name));
  }
  return "";
}

}  // namespace tapeformer
