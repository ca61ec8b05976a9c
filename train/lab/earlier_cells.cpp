#include "train/lab/earlier_cells.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/check.h"
#include "train/config/config_keys.h"
#include "train/config/config_paths.h"
#include "train/runs/code_versions.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

// Its files are taken to have moved to where those of `now` are, if they seem to have.
Config earlier_request(const fs::path& run, const Config& now) {
  Config earlier;
  apply_settings(read_settings(run / kCellRequest), earlier);
  follow_moves(earlier, now);
  return earlier;
}

// Without those that change no result.
std::vector<Difference> changes_between(const Config& earlier, const Config& now) {
  std::vector<Difference> changes = differences(earlier, now);
  std::erase_if(changes, [](const Difference& change) {
    return change.key == "train.threads" || change.key == "train.stop_on_failure";
  });
  return changes;
}

const SweepCell& nearest_cell(const SweepPlan& plan, const ListedCell& cell) {
  return *std::ranges::max_element(plan.cells, {}, [&](const SweepCell& planned) {
    int shared = 0;
    for (size_t axis = 0; axis < plan.axes.size(); ++axis)
      shared += planned.values[axis] == cell.values[axis] ? 1 : 0;
    return shared;
  });
}

// The keys in which two cells differ because their values do.
std::set<std::string> keys_apart(const ListedCell& cell, const SweepCell& planned) {
  std::set<std::string> keys;
  if (cell.parameters > 0) keys = {"model.width", "model.ffn_width"};
  for (size_t axis = 0; axis < cell.axes.size(); ++axis) {
    if (cell.values[axis] == planned.values[axis]) continue;
    keys.insert(cell.keys[axis].begin(), cell.keys[axis].end());
    keys.insert(planned.keys[axis].begin(), planned.keys[axis].end());
  }
  return keys;
}

// To follow "which". Empty if the earlier run can join the plan's.
std::string why_apart(const ListedCell& cell, const fs::path& run, const SweepPlan& plan,
                      const std::vector<std::string>& stamps) try {
  if (cell.axes.empty()) return "is not in this grid, and whose own is not known";
  if (cell.axes != plan.axes) return "has other axes";
  if (cell.parameters != plan.parameters.value_or(0)) return "was sized for other parameters";
  const SweepCell& planned = nearest_cell(plan, cell);
  const Config earlier = earlier_request(run, planned.config);
  const std::set<std::string> free = keys_apart(cell, planned);
  bool has_own_data = false;
  for (const Difference& change : changes_between(earlier, planned.config)) {
    if (!free.contains(change.key))
      return fmt::format("was run with {}: {}, where it is now {}", change.key, change.before,
                         change.after);
    has_own_data =
        has_own_data || change.key.starts_with("data.") || change.key.starts_with("objective.");
  }
  check_same_code(earlier, run);
  const auto is_its_stamp = [&](const std::string& stamp) {
    return !stamp.empty() && starts_with(run / kCellRequest, stamp);
  };
  return has_own_data || std::ranges::any_of(stamps, is_its_stamp) ? "" : "was run on other text";
} catch (const InputError& error) {
  return fmt::format("this command could not have run ({})", error.what());
}

// Those that are listed, in that order, and then any others.
std::vector<ListedCell> cells_with_runs(const fs::path& folder) {
  const CellList list = read_cell_list(folder);
  std::vector<ListedCell> cells = list.cells;
  cells.insert(cells.end(), list.left_out.begin(), list.left_out.end());
  std::set<std::string> unlisted;
  for (const fs::path& inside : fs::directory_iterator(folder)) unlisted.insert(inside.filename());
  for (const ListedCell& cell : cells) unlisted.erase(cell.folder);
  for (const std::string& name : unlisted) cells.push_back({name});
  std::erase_if(cells, [&](const ListedCell& cell) {
    return !holds_a_run(folder / cell.folder) || !fs::exists(folder / cell.folder / kCellRequest);
  });
  return cells;
}

// Along each axis, values go in the order that they first come in `earlier`, and then in `cells`.
void sort_into_grid(std::vector<ListedCell>& cells, const std::vector<ListedCell>& earlier) {
  for (size_t axis = cells[0].axes.size(); axis-- > 0;) {
    std::map<std::string, size_t> ranks;
    for (const std::vector<ListedCell>* source : {&earlier, &std::as_const(cells)}) {
      for (const ListedCell& cell : *source) {
        if (cell.axes == cells[0].axes) ranks.emplace(cell.values[axis], ranks.size());
      }
    }
    std::ranges::stable_sort(cells, {},
                             [&](const ListedCell& cell) { return ranks[cell.values[axis]]; });
  }
}

}  // namespace

void check_same_request(const SweepCell& cell, const std::string& stamp, const fs::path& run) {
  if (!fs::exists(run / kCellRequest) || !fs::exists(run / "metrics.jsonl")) return;
  for (const Difference& change : changes_between(earlier_request(run, cell.config), cell.config)) {
    refuse("{} was run with {}: {}, and now it is {}. Restore that, or choose another --out",
           run.string(), change.key, change.before, change.after);
  }
  check_same_code(cell.config, run);
  if (!starts_with(run / kCellRequest, stamp)) {
    refuse(
        "the text in data.path has changed since {} was run, or an earlier release of tapeformer "
        "ran it, and read or split the data in another way. Restore it, or choose another --out",
        run.string());
  }
}

CellList list_cells(const SweepPlan& plan, const std::vector<std::string>& stamps,
                    const fs::path& folder) {
  CellList list{.axes = plan.axes};
  std::set<std::string> planned;
  for (const SweepCell& cell : plan.cells) {
    list.cells.push_back({cell.folder, plan.axes, cell.values, cell.keys, cell.config.seed,
                          plan.parameters.value_or(0)});
    planned.insert(cell.folder);
  }
  const std::vector<ListedCell> earlier = cells_with_runs(folder);
  for (ListedCell cell : earlier) {
    if (planned.contains(cell.folder)) continue;
    cell.why_left_out = why_apart(cell, folder / cell.folder, plan, stamps);
    (cell.why_left_out.empty() ? list.cells : list.left_out).push_back(cell);
  }
  if (list.cells.size() > plan.cells.size()) sort_into_grid(list.cells, earlier);
  return list;
}

}  // namespace tapeformer
