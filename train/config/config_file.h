#pragma once

#include "train/config/config.h"
#include "train/config/config_value.h"

namespace tapeformer {

// The settings of a YAML document, flattened to dotted keys. `name` stands for it in errors.
Settings parse_settings(const std::string& yaml, const std::string& name,
                        const std::filesystem::path& folder);
// Where shipped configs are looked for: beside the program, and wherever a front end adds.
Paths& config_folders();
// The file `name` in `folder`. If there is none, a shipped config such as "quickstart" may be
// meant.
std::filesystem::path find_config(const std::filesystem::path& name,
                                  const std::filesystem::path& folder = {});
// Those of a file, after those of the files that it extends.
Settings read_settings(const std::filesystem::path& file);
// Those of "key.path=value" arguments.
Settings parse_overrides(const std::vector<std::string>& arguments);

// Later settings win. An unknown key or a bad value is an InputError that names its place.
void apply_settings(const Settings& settings, Config& config);
void apply_settings(const Settings& settings, Request& request);

// The config that `to_yaml` wrote into a checkpoint. This program need not have its block or its
// objective. `name` stands for it in errors.
Config stored_config(const std::string& yaml, const std::string& name);
// The same from the settings of a run's config.yaml.
Config stored_config(const Settings& settings);

// A file and its overrides, validated.
Request load_config(const std::filesystem::path& file,
                    const std::vector<std::string>& overrides = {});

}  // namespace tapeformer
