#include "train/lab/results_table.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/check.h"
#include "train/io/text.h"
#include "train/lab/ramp.h"

namespace tapeformer {
namespace {

constexpr std::string_view kTableMark =
    "tapeformer report: the mean and sample standard deviation over seeds";

struct TableColumn {
  std::string name;
  std::function<double(const RunRecord&)> measure;
  bool is_of_ramps = false;  // they have a rate, and the scores after their collapse mean nothing
};

bool is_ramp(const Arm& arm) { return arm.runs[0].config.is_ramp(); }

// An arm's seeds are counted in the first column of its kind.
std::vector<TableColumn> table_columns(const Study& study) {
  std::vector<TableColumn> columns;
  if (std::ranges::any_of(study.arms, is_ramp))
    columns.push_back({"largest_stable_lr", largest_stable_rate, true});
  if (study.is_ramp()) return columns;
  const bool in_bits = study.unit == kBitsPerByteUnit;
  columns.push_back({in_bits ? "val_bits_per_byte" : "val_loss", &RunRecord::val_loss});
  for (const Arm& arm : study.arms) {
    for (const RunRecord& run : arm.runs) {
      const std::string metric = run.shown_metric();
      if (!run.summary || !run.summary->val_metrics.contains(metric) ||
          run.shows_accuracy_by_token() ||
          std::ranges::count(columns, "val_" + metric, &TableColumn::name) > 0)
        continue;
      columns.push_back({"val_" + metric, [metric](const RunRecord& other) {
                           const TaskMetrics& scores = other.summary->val_metrics;
                           return scores.contains(metric) ? scores.at(metric) : NAN;
                         }});
    }
  }
  return columns;
}

// A run that is still to end has no result, and one that diverged has only its limit.
Estimate result_of(const Arm& arm, const TableColumn& column) {
  return arm.estimate([&](const RunRecord& run) {
    const RunOutcome worst = run.config.is_ramp() ? RunOutcome::kDiverged : RunOutcome::kAbandoned;
    return run.outcome() <= worst && column.is_of_ramps == is_ramp(arm) ? column.measure(run) : NAN;
  });
}

std::string table_ending(const std::filesystem::path& file) {
  return case_folded(file.extension().string());
}

}  // namespace

Table results_table(const Study& study, bool for_programs) {
  const std::vector<TableColumn> columns = table_columns(study);
  const bool tells_bounds = for_programs && columns[0].is_of_ramps;
  Table table = {study.axes};
  for (const TableColumn& column : columns) {
    table[0].push_back(for_programs ? column.name + "_mean" : column.name);
    if (for_programs) table[0].push_back(column.name + "_deviation");
  }
  if (tells_bounds) table[0].emplace_back("is_lower_bound");
  table[0].insert(table[0].end(), {"seeds", "outcomes"});
  for (const Arm& arm : study.arms) {
    std::vector<std::string>& row = table.emplace_back(arm.values);
    const RateLimit limit(arm);
    for (const TableColumn& column : columns) {
      const Estimate result = result_of(arm, column);
      if (for_programs) {
        row.push_back(result.seeds > 0 ? fmt::format("{}", result.mean) : "");
        row.push_back(result.seeds > 1 ? fmt::format("{}", result.deviation) : "");
      } else if (column.is_of_ramps != is_ramp(arm)) {
        row.emplace_back();
      } else {
        row.push_back(is_ramp(arm) ? limit.text() : result.text());
      }
    }
    if (tells_bounds) row.push_back(is_ramp(arm) ? fmt::format("{}", limit.is_lower_bound) : "");
    const TableColumn& counted =
        *std::ranges::find(columns, is_ramp(arm), &TableColumn::is_of_ramps);
    row.push_back(std::to_string(result_of(arm, counted).seeds));
    row.push_back(is_ramp(arm) ? limit.endings : arm.outcomes());
  }
  return study.with_conditions(table);
}

void check_table_file(const std::filesystem::path& file) {
  const std::string ending = table_ending(file);
  if (ending != ".csv" && ending != ".md" && ending != ".tex")
    refuse("cannot tell the format of the table {}. End its name in .csv, .md or .tex",
           file.string());
  const std::string start = start_of_file(file, 1 << 16);
  const std::string first_line = start.substr(0, start.find('\n'));
  check_replaceable(file,
                    first_line.find(kTableMark) != std::string::npos ||
                        (first_line.find("_deviation,") != std::string::npos &&
                         first_line.ends_with(",seeds,outcomes")),
                    "a table of results", "--table");
}

void save_table(const Study& study, const std::filesystem::path& file) {
  check_table_file(file);
  const std::string ending = table_ending(file);
  const Table table = results_table(study, ending == ".csv");
  if (ending == ".csv") write_file(file, format_csv(table));
  const char* caution =
      study.is_comparable() ? "" : "\nOnly rows with the same `measured_on` compare.\n";
  if (ending == ".md")
    write_file(file,
               fmt::format("<!-- {} -->\n\n{}{}", kTableMark, format_markdown(table), caution));
  if (ending == ".tex") write_file(file, fmt::format("% {}\n{}", kTableMark, format_latex(table)));
}

}  // namespace tapeformer
