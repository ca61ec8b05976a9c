#pragma once

// The rows that blocks and objectives add to the table of keys. nn/own_keys.h declares them.

#include "train/config/config_keys.h"

namespace tapeformer {

// Those of the block and the objective that `config` has chosen.
std::vector<Key> own_keys_of(Config& config);
// The names and types of those of every registered block and objective.
std::vector<Key> registered_keys();
// The settings that give a config the key `name`, such as "model.block: mla" for model.kv_rank.
std::vector<std::string> owners_of(const std::string& name);

// Throws an InputError if one of the keys of the block or objective `name` is a built-in one.
void check_own_key_names(KeyOwner owner, const std::string& name, const std::vector<OwnKey>& keys);

// The names of a config's block and objective.
using Owners = std::map<KeyOwner, std::string>;
Owners owners_in(const Config& config);
// Where a setting has replaced one of those, forgets the keys that only the old one had.
void drop_keys_of_replaced(const Owners& before, Config& config);

// Gives the keys of the chosen block and objective their values: from config.own_settings, or else
// their defaults.
void bind_own_keys(Config& config);

// Takes one value of a stored config. If its owner is not registered, it is kept as it is, to be
// stored again. False if it can be no block's or objective's key.
bool restore_own_key(const Setting& setting, Config& config);

// Throws if a setting is for an owner that was not chosen, or a required key has no value.
void check_own_keys(const Config& config);

// A sentence for an unknown key that may belong to a block or an objective that is not registered.
std::string advice_on_missing_owner(const std::string& key, const Config& config);

}  // namespace tapeformer
