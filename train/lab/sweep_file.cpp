#include "train/lab/sweep_file.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "train/config/config_keys.h"
#include "train/io/files.h"

namespace tapeformer {
namespace {

constexpr size_t kMostCells = 10'000;

struct Choice {
  std::string value;
  Settings settings;
};
struct Axis {
  std::string name;
  std::vector<Choice> choices;
  bool is_named = false;  // its choices are named sets of changes, and not the values of one key
};

std::string as_written(const RawValue& value) {
  if (value.is_null()) return "null";
  return value.is_list ? fmt::format("[{}]", fmt::join(value.items, ", ")) : value.items[0];
}

bool take_prefix(Setting& setting, std::string_view prefix) {
  if (!setting.key.starts_with(prefix)) return false;
  setting.key.erase(0, prefix.size());
  return true;
}

template <typename T>
T& entry_named(std::vector<T>& entries, std::string T::*field, const std::string& name) {
  const auto found = std::ranges::find(entries, name, field);
  return found != entries.end() ? *found : entries.emplace_back(T{name});
}

// In "lr 0.1.optimizer.lr" the name has a dot of its own. It ends where a config's key starts.
std::string arm_name(const Setting& setting) {
  for (const Key& key : all_keys()) {
    if (setting.key.ends_with("." + key.name))
      return setting.key.substr(0, setting.key.size() - key.name.size() - 1);
  }
  return setting.value.is_null() ? setting.key : setting.key.substr(0, setting.key.find('.'));
}

// `setting` is NAME.KEY, or an empty NAME.
void add_named_choice(Axis& axis, Setting setting) {
  axis.is_named = true;
  Choice& choice = entry_named(axis.choices, &Choice::value, arm_name(setting));
  if (take_prefix(setting, choice.value + ".") || !setting.value.is_null())
    choice.settings.push_back(setting);
}

// Whether a setting of the grid is AXIS.NAME.KEY or an empty AXIS.NAME, and not a key with values.
bool is_named_choice(const Setting& setting) {
  const size_t dot = setting.key.find('.');
  if (dot == std::string::npos) return false;
  bool ends_in_key = false;
  for (const Key& key : all_keys()) {
    if (key.name.starts_with(setting.key.substr(0, dot + 1))) return false;
    ends_in_key = ends_in_key || setting.key.substr(dot + 1).ends_with("." + key.name);
  }
  return ends_in_key || setting.value.is_null();
}

void keep_choices(Axis& axis, const Setting& setting) {
  for (const std::string& name : setting.value.items) {
    if (std::ranges::count(axis.choices, name, &Choice::value) == 0)
      refuse("{}: the sweep has no {} '{}'", setting.origin, axis.name, name);
  }
  std::erase_if(axis.choices, [&](const Choice& choice) {
    return std::ranges::count(setting.value.items, choice.value) == 0;
  });
  if (axis.choices.empty()) refuse("{}: {} needs at least one name", setting.origin, axis.name);
}

// The first setting of `key` along an axis, if it has one.
const Setting* setting_in(const Axis& axis, const std::string& key) {
  for (const Choice& choice : axis.choices) {
    const auto found = std::ranges::find(choice.settings, key, &Setting::key);
    if (found != choice.settings.end()) return &*found;
  }
  return nullptr;
}

// Two axes, or an axis and an override, may not set the same key.
void check_nothing_is_undone(const std::vector<Axis>& axes, const Settings& overrides) {
  for (const Axis& axis : axes) {
    for (const Choice& choice : axis.choices) {
      for (const Setting& setting : choice.settings) {
        const auto sets_it_too = [&](const Axis& other) {
          return &other != &axis && setting_in(other, setting.key) != nullptr;
        };
        if (axis.is_named && (std::ranges::any_of(axes, sets_it_too) ||
                              std::ranges::count(overrides, setting.key, &Setting::key) > 0)) {
          refuse("{}: the {} '{}' sets {}, which the grid or an override would undo",
                 setting.origin, axis.name, choice.value, setting.key);
        }
      }
    }
  }
}

int64_t read_parameters(const Setting& setting, std::vector<Axis> axes, const Settings& overrides) {
  axes.push_back({"", {{"", overrides}}});
  for (const Axis& axis : axes) {
    for (const char* key : {"model.width", "model.ffn_width"}) {
      if (const Setting* fixed = setting_in(axis, key)) {
        refuse("{}: {} is chosen to give each model the sweep's parameters. Remove one of them",
               fixed->origin, key);
      }
    }
  }
  try {
    return integer(1, 1'000'000'000'000).read(setting.value);
  } catch (const InputError& error) {
    refuse("{}: parameters: {}", setting.origin, error.what());
  }
}

Axis axis_of(const Setting& setting, const std::vector<RawValue>& values) {
  if (values.empty()) refuse("{}: grid.{} needs at least one value", setting.origin, setting.key);
  Axis axis{setting.key};
  for (const RawValue& value : values) {
    if (std::ranges::count(axis.choices, as_written(value), &Choice::value) > 0) {
      refuse("{}: grid.{} has {} twice", setting.origin, setting.key, as_written(value));
    }
    axis.choices.push_back({as_written(value), {{setting.key, value, setting.origin}}});
  }
  return axis;
}

// Such as "norm_placement=post,seed=1". A name that had to be changed ends in the original's hash.
std::string folder_name(const std::vector<std::string>& axes,
                        const std::vector<std::string>& values) {
  std::string exact;
  for (size_t i = 0; i < axes.size(); ++i) {
    exact +=
        fmt::format("{}{}={}", i > 0 ? "," : "", axes[i].substr(axes[i].rfind('.') + 1), values[i]);
  }
  std::string name = exact.substr(0, 150);
  const auto unsafe = [](char c) {
    return std::isalnum(static_cast<uint8_t>(c)) == 0 &&
           std::string_view("=,._+-").find(c) == std::string_view::npos;
  };
  std::ranges::replace_if(name, unsafe, '_');
  return name == exact ? name : fmt::format("{}-{:08x}", name, checksum(exact));
}

}  // namespace

SweepPlan read_sweep(const std::filesystem::path& file, const std::vector<std::string>& overrides) {
  const Settings settings = read_settings(file);
  return plan_sweep(file.string(), settings, parse_overrides(overrides));
}

SweepPlan plan_sweep(const std::string& name, const Settings& settings, const Settings& overrides) {
  Settings base;
  Settings shared;
  Settings last;
  Axis arms{"arm"};
  std::optional<Setting> parameters;
  std::vector<Axis> axes;
  const auto add_to_grid = [&](Setting setting) {
    if (is_named_choice(setting)) {
      Axis& axis = entry_named(axes, &Axis::name, setting.key.substr(0, setting.key.find('.')));
      take_prefix(setting, axis.name + ".");
      return add_named_choice(axis, setting);
    }
    entry_named(axes, &Axis::name, setting.key) = axis_of(
        setting, setting.value.is_list ? setting.value.elements : std::vector{setting.value});
  };
  for (Setting setting : settings) {
    if (setting.key == "base") {
      if (setting.value.items.size() != 1) refuse("{}: base takes one path", setting.origin);
      base = read_settings(find_config(setting.value.items[0], setting.value.folder));
    } else if (take_prefix(setting, "set.")) {
      shared.push_back(setting);
    } else if (take_prefix(setting, "grid.")) {
      add_to_grid(setting);
    } else if (take_prefix(setting, "arms.")) {
      add_named_choice(arms, setting);
    } else if (setting.key == "parameters") {
      parameters = setting;
    } else if (!setting.value.is_null()) {
      refuse(
          "{}: a sweep file has base, set, arms, grid and parameters, and not '{}'. Put a config's "
          "keys under "
          "set",
          setting.origin, setting.key);
    }
  }
  if (!arms.choices.empty()) axes.insert(axes.begin(), arms);
  for (Setting setting : overrides) {
    if (take_prefix(setting, "grid.")) {
      add_to_grid(setting);
    } else if (setting.key == "parameters") {
      parameters = setting;
    } else if (const auto axis = std::ranges::find(axes, setting.key, &Axis::name);
               axis != axes.end()) {
      if (axis->is_named) {
        keep_choices(*axis, setting);
      } else {
        *axis = axis_of(setting, {setting.value});
      }
    } else {
      last.push_back(setting);
    }
  }
  check_nothing_is_undone(axes, last);
  if (axes.empty()) refuse("{} has no grid. Add one, such as 'grid: {{seed: [1, 2]}}'", name);

  SweepPlan plan{.cells = {{}}};
  apply_settings(base, plan.cells[0].config);
  apply_settings(shared, plan.cells[0].config);
  for (const Axis& axis : axes) {
    if (plan.cells.size() * axis.choices.size() > kMostCells) {
      refuse("{}: a sweep may have {} cells", name, kMostCells);
    }
    plan.axes.push_back(axis.name);
    for (const SweepCell& partial : std::exchange(plan.cells, {})) {
      for (const Choice& choice : axis.choices) {
        SweepCell& cell = plan.cells.emplace_back(partial);
        cell.values.push_back(choice.value);
        apply_settings(choice.settings, cell.config);
        std::vector<std::string>& keys = cell.keys.emplace_back();
        for (const Setting& setting : choice.settings) keys.push_back(setting.key);
      }
    }
  }
  for (SweepCell& cell : plan.cells) {
    apply_settings(last, cell.config);
    cell.folder = folder_name(plan.axes, cell.values);
  }
  if (parameters && !parameters->value.is_null())
    plan.parameters = read_parameters(*parameters, axes, last);
  return plan;
}

}  // namespace tapeformer
