#include "train/lab/diagnostic_maps.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "train/lab/curves.h"

namespace tapeformer {
namespace {

// Deep or long runs are averaged down to what a figure can show.
HeatMap heat_map(const std::vector<Diagnostics>& lines, size_t measure) {
  HeatMap map{kMeasureNames[measure].title, "step", "layer"};
  for_bins(lines.size(), 60, [&](size_t begin, size_t /*end*/) {
    map.columns.push_back(std::to_string(lines[begin].step));
  });
  for_bins(lines[0].layers[measure].size(), 50, [&](size_t first_layer, size_t end_layer) {
    map.rows.insert(map.rows.begin(), std::to_string(first_layer));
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

void add_expert_load(Page& page, const Diagnostics& last) {
  HeatMap map{fmt::format("Each expert's share of the tokens, at step {}", last.step), "expert",
              "layer"};
  double largest = 0;
  for (const std::vector<double>& shares : last.expert_load) {
    if (shares.empty() || shares.size() != last.expert_load[0].size()) return;
    map.values.insert(map.values.begin(), shares);
    map.rows.insert(map.rows.begin(), std::to_string(map.values.size() - 1));
    largest = std::max(largest, std::ranges::max(shares));
  }
  while (map.columns.size() < map.values[0].size())
    map.columns.push_back(std::to_string(map.columns.size()));
  map.scale = {0, largest};
  page.figure("expert_load", draw(map));
}

// One for all the arms, so that a colour means the same in each. A run that diverged has a say only
// if all did, since its values would leave the others one flat colour.
Scale shared_scale(const std::vector<const Arm*>& arms, size_t measure) {
  std::vector<double> sound, all;
  for (const Arm* arm : arms) {
    for (const std::vector<double>& row : heat_map(arm->runs[0].diagnostics, measure).values) {
      all.insert(all.end(), row.begin(), row.end());
      if (arm->runs[0].outcome() != RunOutcome::kDiverged)
        sound.insert(sound.end(), row.begin(), row.end());
    }
  }
  return Scale::fitting(sound.empty() ? all : sound);
}

}  // namespace

void add_diagnostics(Page& page, const Study& study) {
  std::vector<const Arm*> arms;
  for (const Arm& arm : study.arms) {
    if (!arm.runs[0].diagnostics.empty()) arms.push_back(&arm);
  }
  if (arms.empty()) return;
  page.heading("Inside the model");
  page.paragraph(fmt::format(
      "{}White is a value that was not finite.",
      arms.size() > 1
          ? "The maps are of each arm's first seed. Those of one measure share a colour "
            "scale, which a run that diverged may go beyond. "
          : ""));
  std::vector<Scale> scales;
  scales.reserve(kLayerMeasures);
  for (size_t measure = 0; measure < kLayerMeasures; ++measure)
    scales.push_back(shared_scale(arms, measure));
  bool shown_a_failure = false;
  for (const Arm* arm : arms) {
    const RunRecord& run = arm->runs[0];
    page.begin_fold(fmt::format("{}: {}", study.label(*arm), name_of(run.outcome())),
                    arms.size() <= 2 || (run.outcome() != RunOutcome::kTrained &&
                                         !std::exchange(shown_a_failure, true)));
    for (size_t measure = 0; measure < kLayerMeasures; ++measure) {
      HeatMap map = heat_map(run.diagnostics, measure);
      map.scale = scales[measure];
      if (!map.rows.empty()) page.figure(kMeasureNames[measure].key, draw(map));
    }
    if (!run.diagnostics.back().expert_load.empty()) add_expert_load(page, run.diagnostics.back());
    const auto chart = [&](const char* name, const char* title, const char* unit,
                           double Diagnostics::*field, bool logarithmic = false) {
      LineChart line{
          title, "step", unit, {{"", over_seeds(*arm, curve_of(&RunRecord::diagnostics, field))}}};
      std::vector<double> values;
      for (const LineChart::Point& point : line.series[0].points)
        values.insert(values.end(), {point.y, point.low, point.high});
      std::erase_if(values, [](double value) { return !std::isfinite(value); });
      if (values.empty()) return;
      line.y_scale = Scale::fitting(values, logarithmic && std::ranges::min(values) > 0);
      page.figure(name, draw(line));
    };
    chart("total_weight_norm", "Norm of all the weights", "L2 norm",
          &Diagnostics::total_weight_norm);
    chart("log_z", "log Z of the logits", "log Z", &Diagnostics::log_z);
    chart("output_change", "Change in the logits since init", "RMS", &Diagnostics::output_change);
    chart("sharpness", "Sharpness", "eigenvalue", &Diagnostics::sharpness, true);
    chart("adam_sharpness", "Sharpness as Adam meets it", "eigenvalue",
          &Diagnostics::adam_sharpness, true);
    page.end_fold();
  }
}

}  // namespace tapeformer
