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
  std::vector<Axis> axes;
  const auto add_to_grid = [&](const Setting& setting) {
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
      Choice& arm = entry_named(arms.choices, &Choice::value, arm_name(setting));
      if (take_prefix(setting, arm.value + ".") || !setting.value.is_null())
        arm.settings.push_back(setting);
    } else if (!setting.value.is_null()) {
      refuse(
          "{}: a sweep file has base, set, arms and grid, and not '{}'. Put a config's keys under "
          "set",
          setting.origin, setting.key);
    }
  }
  for (Setting setting : overrides) {
    if (take_prefix(setting, "grid.")) {
      add_to_grid(setting);
    } else if (const auto axis = std::ranges::find(axes, setting.key, &Axis::name);
               axis != axes.end()) {
      *axis = axis_of(setting, {setting.value});
    } else {
      last.push_back(setting);
    }
  }
  for (const Choice& arm : arms.choices) {
    for (const Setting& setting : arm.settings) {
      if (std::ranges::count(axes, setting.key, &Axis::name) +
              std::ranges::count(last, setting.key, &Setting::key) >
          0) {
        refuse("{}: the arm '{}' sets {}, which the grid or an override would undo", setting.origin,
               arm.value, setting.key);
      }
    }
  }
  if (!arms.choices.empty()) axes.insert(axes.begin(), arms);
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
      }
    }
  }
  for (SweepCell& cell : plan.cells) {
    apply_settings(last, cell.config);
    cell.folder = folder_name(plan.axes, cell.values);
  }
  return plan;
}

}  // namespace tapeformer
