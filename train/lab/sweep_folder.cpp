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

bool holds_a_run(const fs::path& folder) {
  return fs::exists(folder / "metrics.jsonl") && fs::exists(folder / "config.yaml");
}

// Nothing if the folder has no list that can be read, as those of earlier releases have not.
std::optional<TitledStudy> listed_study(const fs::path& folder) try {
  const Json list = Json::parse(start_of_file(folder / kCellList, 64 << 20));
  const std::vector<std::string> axes = list.at("axes");
  std::vector<RunRecord> runs;
  std::optional<Config> example;
  for (const Json& cell : list.at("cells")) {
    const std::string name = cell.at("folder");
    RunRecord& run = runs.emplace_back(holds_a_run(folder / name) ? RunRecord::read(folder / name)
                                                                  : RunRecord{name});
    run.values = cell.at("values");
    run.failed = cell.at("failed");
    if (run.failed) run.error = error_of_cell(folder / name);
    run.config.seed = cell.at("seed");
    if (run.values.size() != axes.size()) return std::nullopt;
    if (!example && holds_a_run(folder / name)) example = run.config;
  }
  if (!example) return std::nullopt;
  // A cell that never started has no config of its own, and the defaults would set it apart.
  for (RunRecord& run : runs) {
    example->seed = run.config.seed;
    if (!holds_a_run(folder / run.name)) run.config = *example;
  }
  return TitledStudy{list.at("title"), {axes, std::move(runs)}};
} catch (const Json::exception&) {
  return std::nullopt;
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

void write_cell_list(const fs::path& folder, const std::string& title,
                     const std::vector<std::string>& axes, const std::vector<RunRecord>& runs) {
  Json list = {{"title", title}, {"axes", axes}};
  for (const RunRecord& run : runs)
    list["cells"].push_back({{"folder", run.name},
                             {"values", run.values},
                             {"seed", run.config.seed},
                             {"failed", run.failed}});
  write_file(folder / kCellList, list.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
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
  if (folders.size() == 1) {
    if (std::optional<TitledStudy> sweep = listed_study(folders[0])) return std::move(*sweep);
  }
  std::vector<RunRecord> runs;
  for (const std::string& folder : folders) {
    for (const fs::path& run : run_folders_in(folder)) {
      runs.push_back(RunRecord::read(run));
      runs.back().name = run.string();
    }
  }
  std::string title =
      runs.size() == 1 ? runs[0].name : fmt::format("{} runs compared", runs.size());
  return {std::move(title), Study::of(std::move(runs))};
}

}  // namespace tapeformer
