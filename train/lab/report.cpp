#include "train/lab/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "core/check.h"
#include "train/config/config_keys.h"
#include "train/lab/plot/figures.h"
#include "train/lab/review.h"

namespace tapeformer {
namespace {

using Points = std::vector<LineChart::Point>;
using Curve = std::function<Points(const RunRecord&)>;
using Strings = std::vector<std::string>;

// The place of `item` in `items`, to which it is added if new.
size_t index_in(Strings& items, const std::string& item) {
  const size_t index = std::ranges::find(items, item) - items.begin();
  if (index == items.size()) items.push_back(item);
  return index;
}

// Calls visit(begin, end) on at most `most` near-equal runs of [0, count).
template <typename Visit>
void for_bins(size_t count, size_t most, const Visit& visit) {
  const size_t size = (count + most - 1) / most;
  for (size_t begin = 0; begin < count; begin += size) visit(begin, std::min(count, begin + size));
}

Points training_loss(const RunRecord& run) {
  Points points;
  for_bins(run.metrics.size(), 300, [&](size_t begin, size_t end) {
    std::vector<double> losses;
    for (size_t i = begin; i < end; ++i) {
      if (run.metrics[i].step > 0) losses.push_back(run.metrics[i].loss);
    }
    if (losses.empty()) return;
    points.push_back({static_cast<double>(run.metrics[end - 1].step), spread_of(losses).mean});
  });
  return points;
}

Points validation_loss(const RunRecord& run) {
  Points points;
  for (const Metrics& line : run.metrics) {
    if (line.val_loss) points.push_back({static_cast<double>(line.step), *line.val_loss});
  }
  return points;
}

template <typename Line>
Curve curve_of(std::vector<Line> RunRecord::*lines, double Line::*field) {
  return [=](const RunRecord& run) {
    Points points;
    for_bins((run.*lines).size(), 300, [&](size_t begin, size_t /*end*/) {
      points.push_back({static_cast<double>((run.*lines)[begin].step), (run.*lines)[begin].*field});
    });
    return points;
  };
}

// The mean of the values, in a band from the least to the greatest. One NaN makes it a gap.
LineChart::Point banded(double x, const std::vector<double>& values) {
  const double mean = spread_of(values).mean;
  if (values.size() == 1 || !std::isfinite(mean)) return {x, mean};
  return {x, mean, std::ranges::min(values), std::ranges::max(values)};
}

Points over_seeds(const Arm& arm, const Curve& curve) {
  std::map<double, std::vector<double>> by_step;
  for (const RunRecord& run : arm.runs) {
    for (const LineChart::Point& point : curve(run)) by_step[point.x].push_back(point.y);
  }
  Points points;
  for (const auto& [step, values] : by_step) points.push_back(banded(step, values));
  return points;
}

class Report {
 public:
  Report(const std::string& title, const Study& study)
      : page_(title),
        study_(study),
        last_axis_(study.axes.size() > 1 ? study.axes.size() - 1 : SIZE_MAX) {
    for (const Arm& arm : study.arms) {
      for (const RunRecord& run : arm.runs) runs_.push_back(&run);
    }
  }

  Page build() {
    page_.heading("Findings");
    page_.list(findings(study_));
    if (runs_.size() > 1) add_outcomes();
    add_main_metric();
    add_losses();
    if (runs_.size() == 1 && !runs_[0]->review.is_null()) add_review(page_, runs_[0]->review);
    add_diagnostics();
    add_settings();
    return page_;
  }

 private:
  // Where all runs have about the same one, as they do on the same data.
  std::optional<LineChart::Series> frequency_line() const {
    std::vector<double> losses;
    for (const RunRecord* run : runs_) {
      if (run->summary && run->summary->frequency_loss)
        losses.push_back(*run->summary->frequency_loss);
    }
    if (losses.empty() || spread_of(losses).deviation > 0.01) return std::nullopt;
    return LineChart::Series{runs_[0]->summary && !runs_[0]->summary->main_metric.empty()
                                 ? "guessing"
                                 : "token frequencies",
                             {{0, losses[0]}}};
  }

  void add_outcomes() {
    page_.heading("Outcomes");
    page_.paragraph(
        fmt::format("Each mark is a seed, and each number the mean validation loss. A run has "
                    "stalled if it ends "
                    "less than {} nat below the loss of guessing each token by its frequency.",
                    kStallMargin));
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
    if (!study_.axes.empty()) add_loss_along_last_axis();
    page_.table(study_.table());
  }

  // Only where that axis has three or more numbers.
  void add_loss_along_last_axis() {
    LineChart chart{"Final validation loss", study_.axes.back(), "loss (nats)"};
    Strings names;
    std::vector<double> xs;
    for (const Arm& arm : study_.arms) {
      char* end = nullptr;
      xs.push_back(std::strtod(arm.values.back().c_str(), &end));
      if (*end != '\0') return;
      std::vector<double> losses;
      for (const RunRecord& run : arm.runs) losses.push_back(run.val_loss());
      const size_t index = index_in(names, study_.label(arm, study_.axes.size() - 1));
      if (index == chart.series.size()) chart.series.push_back({names[index]});
      chart.series[index].points.push_back(banded(xs.back(), losses));
      std::ranges::sort(chart.series[index].points, {}, &LineChart::Point::x);
    }
    if (chart.series[0].points.size() < 3) return;
    chart.logarithmic_x =
        std::ranges::min(xs) > 0 && std::ranges::max(xs) >= 8 * std::ranges::min(xs);
    chart.reference = frequency_line();
    chart.y_scale = loss_scale({chart});
    page_.figure("final_loss", draw(chart));
  }

  // One scale for all, which a run that explodes does not get to flatten.
  Scale loss_scale(const std::vector<LineChart>& charts) const {
    double ceiling = 0;
    for (const RunRecord* run : runs_) {
      ceiling = std::fmax(ceiling, 1.25 * run->first_loss());
    }
    std::vector<double> values;
    for (const LineChart& chart : charts) {
      if (chart.reference) values.push_back(chart.reference->points[0].y);
      for (const LineChart::Series& series : chart.series) {
        for (const LineChart::Point& point : series.points)
          values.insert(values.end(), {point.y, point.low, point.high});
      }
    }
    for (double& value : values) value = std::min(value, ceiling);
    const Scale scale = Scale::fitting(values, false);
    const double margin = 0.03 * (scale.high - scale.low);
    return {scale.low - margin, scale.high + margin};
  }

  // A chart for each value of the last axis, with a line for each setting of the others.
  std::vector<LineChart> panels(const std::string& title, const std::string& y_label,
                                const Curve& curve) const {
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
    }
    return charts;
  }

  void add_figures(const std::string& name, const std::vector<LineChart>& charts) {
    for (size_t i = 0; i < charts.size(); ++i) {
      page_.figure(charts.size() > 1 ? fmt::format("{}_{}", name, i + 1) : name, draw(charts[i]));
    }
  }

  // The metric that chose best.ckpt, if the task has one.
  void add_main_metric() {
    const std::string name = runs_[0]->summary ? runs_[0]->summary->main_metric : "";
    if (name.empty()) return;
    page_.heading("Validation " + name);
    add_figures("validation_metric", panels("Validation " + name, name, [&](const RunRecord& run) {
                  Points points;
                  for (const Metrics& line : run.metrics) {
                    if (line.val_metrics.contains(name))
                      points.push_back({static_cast<double>(line.step), line.val_metrics.at(name)});
                  }
                  return points;
                }));
  }

  void add_losses() {
    page_.heading("Loss");
    if (runs_.size() > study_.arms.size()) {
      page_.paragraph(
          "A line is the mean over seeds, and its band runs from the lowest seed to the highest.");
    }
    const auto add = [&](const std::string& name, const std::string& title, const Curve& curve) {
      std::vector<LineChart> charts = panels(title, "loss (nats)", curve);
      for (LineChart& chart : charts) chart.reference = frequency_line();
      const Scale scale = loss_scale(charts);
      for (LineChart& chart : charts) chart.y_scale = scale;
      add_figures(name, charts);
    };
    add("training_loss", "Training loss", training_loss);
    if (std::ranges::any_of(
            runs_, [](const RunRecord* run) { return validation_loss(*run).size() > 1; })) {
      add("validation_loss", "Validation loss", validation_loss);
    }
    if (last_axis_ != SIZE_MAX) return;
    add_figures("learning_rate",
                panels("Learning rate", "rate", curve_of(&RunRecord::metrics, &Metrics::lr)));
    std::vector<LineChart> norms = panels("Gradient norm, before clipping", "norm",
                                          curve_of(&RunRecord::metrics, &Metrics::grad_norm));
    norms.front().logarithmic_y = true;
    add_figures("gradient_norm", norms);
  }

  // Deep or long runs are averaged down to what a figure can show.
  static HeatMap heat_map(const std::vector<Diagnostics>& lines, size_t measure) {
    HeatMap map{kMeasureNames[measure].title, "step", "layer"};
    for_bins(lines.size(), 60, [&](size_t begin, size_t /*end*/) {
      map.columns.push_back(std::to_string(lines[begin].step));
    });
    for_bins(lines[0].layers[measure].size(), 50, [&](size_t first_layer, size_t end_layer) {
      map.rows.insert(map.rows.begin(), std::to_string(first_layer + 1));
      std::vector<double>& row = *map.values.emplace(map.values.begin());
      for_bins(lines.size(), 60, [&](size_t begin, size_t end) {
        std::vector<double> values;
        for (size_t i = begin; i < end; ++i) {
          const std::vector<double>& layers = lines[i].layers[measure];
          for (size_t layer = first_layer; layer < end_layer; ++layer)
            values.push_back(layer < layers.size() ? layers[layer] : NAN);
        }
        row.push_back(spread_of(values).mean);
      });
    });
    return map;
  }

  void add_expert_load(const Diagnostics& last) {
    HeatMap map{fmt::format("Each expert's share of the tokens, at step {}", last.step), "expert",
                "layer"};
    double largest = 0;
    for (const std::vector<double>& shares : last.expert_load) {
      if (shares.empty() || shares.size() != last.expert_load[0].size()) return;
      map.values.insert(map.values.begin(), shares);
      map.rows.insert(map.rows.begin(), std::to_string(map.values.size()));
      largest = std::max(largest, std::ranges::max(shares));
    }
    while (map.columns.size() < map.values[0].size())
      map.columns.push_back(std::to_string(map.columns.size() + 1));
    map.scale = {0, largest};
    page_.figure("expert_load", draw(map));
  }

  void add_diagnostics() {
    if (std::ranges::all_of(runs_, [](const RunRecord* run) { return run->diagnostics.empty(); }))
      return;
    page_.heading("Inside the model");
    page_.paragraph(study_.arms.size() > 1
                        ? "The maps are of each arm's first seed. Each has its own colour scale. "
                          "White is a value that was not finite."
                        : "White is a value that was not finite.");
    for (const Arm& arm : study_.arms) {
      const RunRecord& run = arm.runs.front();
      if (run.diagnostics.empty()) continue;
      page_.begin_fold(fmt::format("{}: {}", study_.label(arm), name_of(run.outcome())),
                       study_.arms.size() <= 2 || (run.outcome() != RunOutcome::kTrained &&
                                                   !std::exchange(shown_a_failure_, true)));
      for (size_t measure = 0; measure < kLayerMeasures; ++measure) {
        HeatMap map = heat_map(run.diagnostics, measure);
        if (map.rows.empty()) continue;
        std::vector<double> values;
        for (const std::vector<double>& row : map.values)
          values.insert(values.end(), row.begin(), row.end());
        map.scale = Scale::fitting(values);
        page_.figure(kMeasureNames[measure].key, draw(map));
      }
      if (!run.diagnostics.back().expert_load.empty()) add_expert_load(run.diagnostics.back());
      const auto chart = [&](const char* name, const char* title, const char* unit,
                             double Diagnostics::*field) {
        page_.figure(name, draw(LineChart{
                               title,
                               "step",
                               unit,
                               {{"", over_seeds(arm, curve_of(&RunRecord::diagnostics, field))}}}));
      };
      chart("log_z", "log Z of the logits", "log Z", &Diagnostics::log_z);
      chart("output_change", "Change in the logits since init", "RMS", &Diagnostics::output_change);
      page_.end_fold();
    }
  }

  void add_settings() {
    page_.heading("Settings");
    const Strings keys = differing_keys(runs_);
    if (!keys.empty()) {
      page_.paragraph("These differ between the runs.");
      Table table = {keys};
      table[0].insert(table[0].begin(), "runs");
      for (const Arm& arm : study_.arms) {
        Strings& row = table.emplace_back(Strings{arm.runs[0].name});
        if (arm.runs.size() > 1) row[0] += fmt::format(" and {} more", arm.runs.size() - 1);
        for (const std::string& key : keys) row.push_back(value_of(arm.runs[0].config, key));
      }
      page_.table(table);
    }
    Table shared = {{"key", "value"}};
    for (const Difference& setting : differences(Config(), runs_[0]->config)) {
      if (setting.key != "seed" && std::ranges::count(keys, setting.key) == 0)
        shared.push_back({setting.key, setting.after});
    }
    page_.paragraph(keys.empty() ? "Every other key has its default."
                                 : "All share these. Every other key has its default.");
    page_.table(shared);
  }

  Page page_;
  const Study& study_;
  const size_t last_axis_;  // where there are several, it gives the grid's columns and the panels
  std::vector<const RunRecord*> runs_;
  bool shown_a_failure_ = false;
};

}  // namespace

Page report_page(const std::string& title, const Study& study) {
  return Report(title, study).build();
}

Page report_page(const std::vector<std::string>& folders) {
  if (folders.empty()) refuse("a report needs at least one run");
  std::vector<RunRecord> runs;
  for (const std::string& folder : folders) {
    runs.push_back(RunRecord::read(folder));
    runs.back().name = folder;
  }
  const std::string title =
      runs.size() == 1 ? runs[0].name : fmt::format("{} runs compared", runs.size());
  return report_page(title, Study::of(std::move(runs)));
}

void ReportWriter::ended(const RunResult& result) {
  const RunRecord record = RunRecord::read(result.folder);
  report_page("Run: " + record.name, Study::of({record})).save(result.folder / "report.html");
}

}  // namespace tapeformer
