#include "train/lab/sweep_folder.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/check.h"
#include "train/engine/evaluation.h"
#include "train/io/text.h"
#include "train/lab/ramp.h"

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCellList = ".tapeformer-sweep";

// `axes` are those of a cell that names none.
std::vector<ListedCell> cells_in(const Json& entries, const std::vector<std::string>& axes) {
  std::vector<ListedCell> cells;
  for (const Json& entry : entries) {
    ListedCell cell{.folder = entry.at("folder"),
                    .axes = entry.value("axes", axes),
                    .values = entry.at("values"),
                    .keys = entry.value("keys", std::vector<std::vector<std::string>>()),
                    .seed = entry.at("seed"),
                    .parameters = entry.value("parameters", int64_t{0}),
                    .failed = entry.at("failed"),
                    .why_left_out = entry.value("why_left_out", "")};
    cell.keys.resize(cell.axes.size());
    if (cell.values.size() == cell.axes.size()) cells.push_back(std::move(cell));
  }
  return cells;
}

Json entry_of(const ListedCell& cell) {
  return {{"folder", cell.folder}, {"values", cell.values},         {"keys", cell.keys},
          {"seed", cell.seed},     {"parameters", cell.parameters}, {"failed", cell.failed}};
}

// Nothing if the folder lists no cell that has started.
std::optional<TitledStudy> listed_study(const fs::path& folder) {
  const CellList list = read_cell_list(folder);
  std::vector<RunRecord> runs;
  std::optional<Config> example;
  for (const ListedCell& cell : list.cells) {
    if (cell.axes != list.axes) return std::nullopt;
    runs.push_back(read_cell(folder, cell));
    if (!example && holds_a_run(folder / cell.folder)) example = runs.back().config;
  }
  if (!example) return std::nullopt;
  // A cell that never started has no config of its own, and the defaults would set it apart.
  for (RunRecord& run : runs) {
    example->seed = run.config.seed;
    if (!holds_a_run(folder / run.name)) run.config = *example;
  }
  TitledStudy sweep{list.title, {list.axes, std::move(runs)}};
  if (!list.left_out.empty()) sweep.study.remarks = {list.remark()};
  return sweep;
}

// The folder itself or, if it is a sweep's, those of its cells.
std::vector<fs::path> run_folders_in(const fs::path& folder) {
  if (!fs::exists(folder / kCellList) && !fs::exists(folder / "results.csv")) return {folder};
  if (holds_a_run(folder)) return {folder};
  std::vector<fs::path> cells;
  for (const fs::path& inside : fs::directory_iterator(folder)) {
    if (holds_a_run(inside)) cells.push_back(inside);
  }
  if (cells.empty()) refuse("no cell of the sweep in {} has started", folder.string());
  std::ranges::sort(cells);
  return cells;
}

}  // namespace

std::string CellList::remark() const {
  if (left_out.empty()) return "";
  return fmt::format(
      "The folder also holds {} earlier cell(s) that cannot join this grid, and are left out of "
      "its results. The first is {}, which {}.",
      left_out.size(), left_out[0].folder, left_out[0].why_left_out);
}

CellList read_cell_list(const fs::path& folder) try {
  const Json list = Json::parse(start_of_file(folder / kCellList, 64 << 20));
  const std::vector<std::string> axes = list.at("axes");
  return {list.at("title"), axes, cells_in(list.at("cells"), axes),
          cells_in(member(list, "left_out"), axes)};
} catch (const Json::exception&) {
  return {};
}

void write_cell_list(const fs::path& folder, const CellList& list) {
  Json record = {{"title", list.title}, {"axes", list.axes}};
  for (const ListedCell& cell : list.cells) record["cells"].push_back(entry_of(cell));
  for (const ListedCell& cell : list.left_out) {
    record["left_out"].push_back(entry_of(cell));
    record["left_out"].back().update({{"axes", cell.axes}, {"why_left_out", cell.why_left_out}});
  }
  write_file(folder / kCellList,
             record.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
}

bool holds_a_run(const fs::path& folder) {
  return fs::exists(folder / "metrics.jsonl") && fs::exists(folder / "config.yaml");
}

RunRecord read_cell(const fs::path& sweep, const ListedCell& cell) {
  const fs::path folder = sweep / cell.folder;
  RunRecord run = holds_a_run(folder) ? RunRecord::read(folder) : RunRecord{cell.folder};
  run.values = cell.values;
  run.config.seed = cell.seed;
  run.failed = cell.failed;
  if (run.failed) run.error = error_of_cell(folder);
  return run;
}

std::string error_of_cell(const fs::path& cell) {
  if (!fs::exists(cell / "log.txt")) return "";
  const std::vector<std::string> log = split_lines(read_file(cell / "log.txt"));
  if (log.empty()) return "";
  constexpr std::string_view kOpening = "error: ";
  return printable(log.back().substr(log.back().starts_with(kOpening) ? kOpening.size() : 0));
}

std::string results_csv(const std::vector<std::string>& axes, const std::vector<RunRecord>& runs) {
  const auto cell = [](double value) {
    return std::isfinite(value) ? fmt::format("{}", value) : "";
  };
  const bool has_ramp =
      std::ranges::any_of(runs, [](const RunRecord& run) { return run.config.is_ramp(); });
  const bool is_watched = has_ramp || std::ranges::any_of(runs, [](const RunRecord& run) {
                            return run.config.stops_on_failure();
                          });
  Table results = {axes};
  results[0].insert(results[0].end(), {"val_loss", "outcome", "folder", "parameters", "tokens",
                                       "flops", "seconds", "val_bits_per_byte"});
  const size_t usual_columns = results[0].size();
  if (is_watched) results[0].insert(results[0].end(), {"failure", "failure_step"});
  if (has_ramp) results[0].insert(results[0].end(), {"largest_stable_lr", "is_lower_bound"});
  for (const RunRecord& run : runs) {
    std::vector<std::string>& row = results.emplace_back(run.values);
    row.insert(row.end(), {cell(run.val_loss()), name_of(run.outcome()), run.name});
    if (const std::optional<Summary>& summary = run.summary) {
      row.insert(row.end(),
                 {std::to_string(summary->parameters), cell(summary->tokens.value_or(NAN)),
                  cell(std::round(summary->flops.value_or(NAN))), cell(summary->wall_s)});
      if (std::isfinite(run.val_loss()) && summary->val_metrics.contains(kBitsPerByte))
        row.push_back(cell(summary->val_metrics.at(kBitsPerByte)));
      row.resize(usual_columns);
      if (const std::optional<Failure>& failure = summary->failure)
        row.insert(row.end(), {name_of(failure->kind), std::to_string(failure->step)});
      row.resize(usual_columns + 2);
      if (const double rate = largest_stable_rate(run); std::isfinite(rate))
        row.insert(row.end(), {cell(rate), is_lower_bound(run) ? "true" : "false"});
    }
    row.resize(results[0].size());
  }
  return format_csv(results);
}

TitledStudy read_study(const std::vector<std::string>& folders) {
  if (folders.empty()) refuse("a report needs at least one run");
  std::vector<std::pair<std::string, Study>> parts;
  std::vector<RunRecord> loose;
  size_t count = 0;
  for (const std::string& folder : folders) {
    if (std::optional<TitledStudy> sweep = listed_study(folder)) {
      if (folders.size() == 1) return std::move(*sweep);
      for (Arm& arm : parts.emplace_back(folder, std::move(sweep->study)).second.arms) {
        for (RunRecord& run : arm.runs) run.name = fs::path(folder) / run.name;
        count += arm.runs.size();
      }
      continue;
    }
    for (const fs::path& run : run_folders_in(folder))
      loose.emplace_back(RunRecord::read(run)).name = run;
  }
  count += loose.size();
  const std::string title = count == 1 ? loose.at(0).name : fmt::format("{} runs compared", count);
  if (parts.empty()) return {title, Study::of(std::move(loose))};
  if (!loose.empty()) parts.emplace_back("single runs", Study::of(std::move(loose)));
  return {title, Study::side_by_side(parts)};
}

}  // namespace tapeformer
