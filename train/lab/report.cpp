#include "train/lab/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "core/check.h"
#include "train/config/config_keys.h"
#include "train/engine/evaluation.h"
#include "train/io/progress.h"
#include "train/io/text.h"
#include "train/lab/best_rates.h"
#include "train/lab/curves.h"
#include "train/lab/diagnostic_maps.h"
#include "train/lab/first_fault.h"
#include "train/lab/plot/figures.h"
#include "train/lab/ramp.h"
#include "train/lab/results_table.h"
#include "train/lab/review.h"
#include "train/lab/sample_tables.h"
#include "train/lab/scaling.h"
#include "train/lab/sweep_folder.h"
#include "train/runs/failure_watch.h"

namespace tapeformer {
namespace {

using Strings = std::vector<std::string>;

// The place of `item` in `items`, to which it is added if new.
size_t index_in(Strings& items, const std::string& item) {
  const size_t index = std::ranges::find(items, item) - items.begin();
  if (index == items.size()) items.push_back(item);
  return index;
}

std::vector<const RunRecord*> runs_of(const Study& study) {
  std::vector<const RunRecord*> runs;
  for (const Arm& arm : study.arms) {
    for (const RunRecord& run : arm.runs) runs.push_back(&run);
  }
  return runs;
}

// Whether its logged loss is an objective's own, which does not compare with val_loss or guessing.
bool logs_another_loss(const RunRecord* run) {
  return std::ranges::any_of(run->metrics, [](const Metrics& line) {
    return line.val_metrics.contains(kObjectiveMetric);
  });
}

// The part of a report on runs that are judged by their loss, which ramps are not.
class LossReport {
 public:
  LossReport(Page& page, const Study& study)
      : page_(page),
        study_(study),
        best_rates_(study),
        last_axis_(study.axes.size() > 1 ? study.axes.size() - 1 : SIZE_MAX),
        runs_(runs_of(study)) {}

  void add() {
    if (runs_.size() > study_.arms.size()) {
      page_.paragraph(
          "In the charts, a line is the mean over seeds, and its band runs from the lowest seed to "
          "the highest.");
    }
    if (std::ranges::any_of(study_.arms, [](const Arm& arm) { return !breakdowns(arm).empty(); })) {
      page_.paragraph(
          "A loss beyond a chart's range is drawn along its top. A cross there marks the step at "
          "which a value stopped being finite.");
    }
    best_rates_.add_to(page_);
    if (runs_.size() > 1) add_outcomes();
    Scaling(study_).add_to(page_);
    add_learning();
    add_sources();
    add_samples(page_, study_);
    add_losses();
    if (runs_.size() == 1 && runs_[0]->summary) add_metrics(page_, *runs_[0]->summary);
    if (runs_.size() == 1 && !runs_[0]->review.is_null()) add_review(page_, runs_[0]->review);
  }

 private:
  // Where all runs have about the same one, as they do on the same data.
  std::optional<LineChart::Series> frequency_line() const {
    std::vector<double> losses;
    for (const RunRecord* run : runs_) {
      if (run->summary && run->summary->baseline_loss)
        losses.push_back(run->loss_factor * *run->summary->baseline_loss);
    }
    if (losses.empty() || !(spread_of(losses).deviation <= 0.003 * losses[0])) return std::nullopt;
    return LineChart::Series{"guessing", {{0, losses[0]}}};
  }

  void add_outcomes() {
    page_.heading("Outcomes");
    page_.paragraph(fmt::format(
        "Each mark is a seed. Each number is the validation {} of the runs' best checkpoints, as a "
        "mean over seeds, and a figure after ± is their sample standard deviation. {}",
        study_.loss_label(), verdict_rule()));
    if (std::ranges::any_of(runs_,
                            [](const RunRecord* run) { return run->config.stops_on_failure(); }))
      page_.paragraph("A run is abandoned once it has clearly failed. " + failure_rule());
    OutcomeGrid grid{"Outcome and validation loss",
                     last_axis_ == SIZE_MAX ? "" : study_.axes.back()};
    for (const Arm& arm : study_.arms) {
      const size_t row = index_in(grid.rows, study_.label(arm, last_axis_));
      const size_t column = index_in(grid.columns, last_axis_ == SIZE_MAX ? "" : arm.values.back());
      grid.cells.resize(grid.rows.size());
      for (auto& cells : grid.cells) cells.resize(grid.columns.size());
      grid.cells[row][column].loss = arm.loss().mean;
      for (const RunRecord& run : arm.runs) {
        grid.cells[row][column].runs.push_back(
            static_cast<OutcomeGrid::Mark>(std::min(run.outcome(), RunOutcome::kFailed)));
      }
    }
    page_.figure("outcomes", draw(grid));
    constexpr size_t kMostLines = 8;  // beyond that, the charts of each size serve
    if (!study_.axes.empty() && (!best_rates_.has_sizes() || grid.rows.size() <= kMostLines))
      add_loss_along_last_axis();
    page_.table(study_.table());
  }

  // Only where that axis has three or more numbers.
  void add_loss_along_last_axis() {
    LineChart chart{"Final validation loss", study_.axes.back(), study_.loss_label()};
    Strings names;
    std::vector<double> xs;
    for (const Arm& arm : study_.arms) {
      const std::optional<double> x = number_in_text(arm.values.back());
      if (!x) return;
      xs.push_back(*x);
      std::vector<double> losses;
      losses.reserve(arm.runs.size());
      for (const RunRecord& run : arm.runs) losses.push_back(run.last_val_loss());
      const size_t index = index_in(names, study_.label(arm, study_.axes.size() - 1));
      if (index == chart.series.size()) chart.series.push_back({names[index]});
      chart.series[index].points.push_back(banded(xs.back(), losses));
    }
    if (chart.series[0].points.size() < 3) return;
    chart.logarithmic_x =
        std::ranges::min(xs) > 0 && std::ranges::max(xs) >= 8 * std::ranges::min(xs);
    chart.reference = frequency_line();
    chart.y_scale = loss_scale({chart});
    page_.figure("final_loss", draw(chart));
  }

  // One scale for all, which a run that explodes does not get to flatten, unless all do.
  Scale loss_scale(const std::vector<LineChart>& charts) const {
    double ceiling = 0;
    for (const RunRecord* run : runs_) {
      ceiling = std::fmax(ceiling, 1.25 * run->first_loss());
      if (logs_another_loss(run)) {
        const double guessing = run->summary.value_or(Summary()).baseline_loss.value_or(NAN);
        const double start =
            std::fmax(validation_loss(*run).front().y, run->loss_factor * guessing);
        ceiling = std::fmax(ceiling, 2 * start);
      }
      // Overfitting can take the validation loss far above that, and is no explosion.
      const TaskMetrics seen = run->summary.value_or(Summary()).at_last_step().train_metrics;
      if (seen.contains("loss") && run->loss_factor * seen.at("loss") < run->first_loss()) {
        for (const LineChart::Point& point : validation_loss(*run))
          ceiling = std::fmax(ceiling, std::min(point.y, 4 * run->first_loss()));
      }
    }
    std::vector<double> values;
    for (const LineChart& chart : charts) {
      if (chart.reference) values.push_back(chart.reference->points[0].y);
      for (const LineChart::Series& series : chart.series) {
        for (const LineChart::Point& point : series.points)
          values.insert(values.end(), {point.y, point.low, point.high});
      }
    }
    const auto has_diverged = [](const RunRecord* run) {
      return run->outcome() == RunOutcome::kDiverged;
    };
    if (std::ranges::all_of(runs_, has_diverged)) return Scale::fitting(values);
    for (double& value : values) value = std::min(value, ceiling);
    const Scale scale = Scale::fitting(values, false);
    const double margin = 0.03 * (scale.high - scale.low);
    return {scale.low - margin, scale.high + margin};
  }

  // A chart for each value of the last axis, with a line for each setting of the others.
  std::vector<LineChart> panels(const std::string& title, const std::string& y_label,
                                const Curve& curve, bool marks_breakdowns = false) const {
    Strings titles;
    std::vector<LineChart> charts;
    for (const Arm& arm : study_.arms) {
      const size_t index =
          index_in(titles, last_axis_ == SIZE_MAX
                               ? title
                               : title + ": " + study_.label(last_axis_, arm.values.back()));
      if (index == charts.size()) charts.push_back({titles[index], "step", y_label});
      charts[index].series.push_back(
          {study_.arms.size() > 1 ? study_.label(arm, last_axis_) : "", over_seeds(arm, curve)});
      if (marks_breakdowns)
        std::ranges::copy(breakdowns(arm), std::back_inserter(charts[index].crosses));
    }
    return charts;
  }

  void add_figures(const std::string& name, const std::vector<LineChart>& charts) {
    for (size_t i = 0; i < charts.size(); ++i) {
      page_.figure(charts.size() > 1 ? fmt::format("{}_{}", name, i + 1) : name, draw(charts[i]));
    }
  }

  // Training and validation on one plot: the task's metric, and the loss. Where there are many
  // evaluations, steps go by their logarithm, which shows a quick start and a slow change alike.
  void add_learning() {
    constexpr size_t kManyEvaluations = 30, kMostArms = 4;
    if (std::ranges::none_of(runs_,
                             [](const RunRecord* run) { return validation_loss(*run).size() > 1; }))
      return;
    page_.heading("Training and validation");
    page_.paragraph(
        "The training loss is that of the logged batches, with any dropout and label smoothing. "
        "Validation is on the fixed sample of train.eval_windows, and at the last step on the "
        "whole "
        "split.");
    const std::string name = runs_[0]->shown_metric();
    const bool folds = study_.arms.size() > kMostArms;
    if (folds) page_.begin_fold("For each arm", false);
    std::vector<LineChart> metrics, losses;
    for (const Arm& arm : study_.arms) {
      const auto both = [&](const std::string& what, const std::string& unit, const Curve& training,
                            const Curve& validation) {
        LineChart chart{
            study_.arms.size() > 1 ? fmt::format("{}: {}", what, study_.label(arm)) : what,
            "step",
            unit,
            {{"training", over_seeds(arm, training)}, {"validation", over_seeds(arm, validation)}}};
        chart.logarithmic_x = chart.series[1].points.size() >= kManyEvaluations;
        if (chart.series[0].points.empty()) chart.series[0].name = "";
        return chart;
      };
      std::string title = metric_words(name);
      if (arm.runs[0].shows_accuracy_by_token()) title += " by token";
      title[0] = static_cast<char>(std::toupper(title[0]));
      metrics.push_back(both(title, name == "exact_match" ? "accuracy" : name,
                             metric_curve(&Metrics::train_metrics, name),
                             metric_curve(&Metrics::val_metrics, name)));
      if (name == kObjectiveMetric) {
        metrics.back() = both("The objective's own loss", name, training_loss,
                              metric_curve(&Metrics::val_metrics, name));
      } else if (name != "spearman" && name != kRewardMetric) {
        metrics.back().y_scale = Scale{-0.02, 1.02};
      }
      // The chart above then has the logged loss, so this one is all cross-entropy.
      const bool is_apart = name == kObjectiveMetric && logs_another_loss(&arm.runs[0]);
      const Curve seen = [](const RunRecord& run) {
        Points points = metric_curve(&Metrics::train_metrics, "loss")(run);
        for (LineChart::Point& point : points) point.y *= run.loss_factor;
        return points;
      };
      losses.push_back(both(is_apart ? "Cross-entropy on the data" : "Loss", study_.loss_label(),
                            is_apart ? seen : Curve(training_loss), validation_loss));
      losses.back().reference = frequency_line();
      losses.back().crosses = breakdowns(arm);
    }
    const Scale scale = loss_scale(losses);
    for (LineChart& chart : losses) chart.y_scale = scale;
    if (!metrics[0].series[1].points.empty()) add_figures("metric", metrics);
    add_figures("loss", losses);
    const Curve bits = metric_curve(&Metrics::val_metrics, kBitsPerByte);
    if (study_.unit == kNats && !bits(*runs_[0]).empty())
      add_figures("bits_per_byte", panels("Validation loss for each byte", kBitsPerByteUnit, bits));
    if (folds) page_.end_fold();
  }

  void add_sources() {
    Table table = {{"run", "source", "val_loss", "val_bits_per_byte"}};
    for (const RunRecord* run : runs_) {
      for (const auto& [name, loss, bits] :
           scores_by_source(run->summary.value_or(Summary()).val_metrics))
        table.push_back({run->name, name, format_loss(loss), format_loss(bits)});
    }
    if (table.size() == 1) return;
    page_.heading("Sources");
    page_.paragraph(
        "Each source of data.weights has its own validation text. A run's validation loss is their "
        "mean, by those weights. The table scores each run's best checkpoint.");
    if (runs_.size() == 1) {
      LineChart chart{"Validation loss of each source", "step", study_.loss_label()};
      for (const SourceScore& source : scores_by_source(runs_[0]->summary->val_metrics)) {
        const std::string key = std::string(kLossOfSource) + source.name;
        chart.series.push_back({source.name, metric_curve(&Metrics::val_metrics, key)(*runs_[0])});
      }
      if (chart.series[0].points.size() > 1) page_.figure("sources", draw(chart));
      for (Strings& row : table) row.erase(row.begin());
    }
    page_.table(table);
  }

  void add_losses() {
    const bool evaluated = std::ranges::any_of(
        runs_, [](const RunRecord* run) { return validation_loss(*run).size() > 1; });
    const bool is_shown = evaluated && runs_.size() == 1;  // by add_learning
    page_.heading(is_shown ? "Updates" : "Loss");
    const auto add = [&](const std::string& name, const std::string& title, const Curve& curve) {
      std::vector<LineChart> charts =
          panels(title, study_.loss_label(), curve, name == "training_loss");
      if (name != "training_loss" || std::ranges::none_of(runs_, logs_another_loss)) {
        for (LineChart& chart : charts) chart.reference = frequency_line();
      }
      const Scale scale = loss_scale(charts);
      for (LineChart& chart : charts) chart.y_scale = scale;
      add_figures(name, charts);
    };
    if (!is_shown) add("training_loss", "Training loss", training_loss);
    if (!is_shown && evaluated) add("validation_loss", "Validation loss", validation_loss);
    if (last_axis_ != SIZE_MAX) return;
    add_figures("learning_rate",
                panels("Learning rate", "rate", curve_of(&RunRecord::metrics, &Metrics::lr)));
    std::vector<LineChart> norms = panels("Gradient norm, before clipping", "norm",
                                          curve_of(&RunRecord::metrics, &Metrics::grad_norm));
    norms.front().logarithmic_y = true;
    add_figures("gradient_norm", norms);
  }

  Page& page_;
  const Study& study_;
  const BestRates best_rates_;
  const size_t last_axis_;  // where there are several, it gives the grid's columns and the panels
  std::vector<const RunRecord*> runs_;
};

void add_settings(Page& page, const Study& study) {
  const std::vector<const RunRecord*> runs = runs_of(study);
  page.heading("Settings");
  const Strings keys = differing_keys(runs);
  if (!keys.empty()) {
    page.paragraph("These differ between the runs.");
    Table table = {keys};
    table[0].insert(table[0].begin(), "runs");
    for (const Arm& arm : study.arms) {
      Strings& row = table.emplace_back(Strings{arm.runs[0].name});
      if (arm.runs.size() > 1) row[0] += fmt::format(" and {} more", arm.runs.size() - 1);
      for (const std::string& key : keys) row.push_back(value_of(arm.runs[0].config, key));
    }
    page.table(table);
  }
  Table shared = {{"key", "value"}};
  for (const Difference& setting : differences(Config(), runs[0]->config)) {
    if (setting.key != "seed" && std::ranges::count(keys, setting.key) == 0)
      shared.push_back({setting.key, setting.after});
  }
  page.paragraph(keys.empty() ? "Every other key has its default."
                              : "All share these. Every other key has its default.");
  page.table(shared);
}

}  // namespace

Page report_page(const std::string& title, const Study& study) {
  Page page(title);
  page.heading("Findings");
  page.list(findings(study));
  if (const Study ramps = study.part(true); !ramps.arms.empty()) add_ramp(page, ramps);
  if (const Study others = study.part(false); !others.arms.empty()) LossReport(page, others).add();
  add_faults_and_spikes(page, study);
  add_diagnostics(page, study);
  add_settings(page, study);
  return page;
}

Page write_report(const std::vector<std::string>& folders,
                  const std::optional<std::filesystem::path>& out,
                  const std::optional<std::filesystem::path>& table) {
  if (out) Page::check_replaceable(*out);
  if (table) check_table_file(*table);
  if (out && out == table) refuse("the page and the table need a file each");
  const auto [title, study] = read_study(folders);
  Page page = report_page(title, study);
  if (out) page.save(*out);
  if (table) save_table(study, *table);
  for (const std::string& remark : study.remarks) note(remark);
  return page;
}

void ReportWriter::ended(const RunResult& result) {
  const RunRecord record = RunRecord::read(result.folder);
  report_page("Run: " + record.name, Study::of({record})).save(result.folder / "report.html");
  if (first_fault(record)) note(describe_fault(record).substr(1));
}

}  // namespace tapeformer
