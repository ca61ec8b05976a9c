#pragma once

// Each figure is described as data, and drawn as SVG. A value that is not finite leaves a gap.

#include <cmath>
#include <optional>

#include "train/lab/plot/svg.h"

namespace tapeformer {

struct LineChart {
  struct Point {
    double x, y;
    double low = NAN, high = NAN;  // a band around the line
  };
  struct Series {
    std::string name;
    std::vector<Point> points;
  };

  std::string title, x_label, y_label;
  std::vector<Series> series;
  bool logarithmic_x = false;
  bool logarithmic_y = false;       // only where the values span enough for that
  std::optional<Scale> y_scale;     // to share with other charts; by default it fits the data
  std::optional<Series> reference;  // a dashed grey line; with one point, a level one
  std::vector<Point> crosses;       // places to point out
  bool shows_zero = false;          // on a linear y axis, however far the values are from it
};
std::string draw(const LineChart& chart);

struct HeatMap {
  std::string title, x_label, y_label;
  std::vector<std::string> columns, rows;   // labels; as many are shown as fit
  std::vector<std::vector<double>> values;  // by row, from the top
  Scale scale;
  bool labels_are_tokens =
      false;                     // show every label, the columns' upright. The figure grows to fit
  bool shows_every_row = false;  // its label, that is. The figure grows for that too
};
std::string draw(const HeatMap& map);

struct OutcomeGrid {
  enum Mark { kTrained, kOverfit, kStalled, kUnjudged, kAbandoned, kDiverged, kOther };
  struct Cell {
    std::vector<Mark> runs;
    double loss = NAN;
  };

  std::string title, x_label, y_label;
  std::vector<std::string> columns, rows;
  std::vector<std::vector<Cell>> cells;  // by row
};
std::string draw(const OutcomeGrid& grid);

// A row of dots for each name, on a logarithmic scale.
struct DotChart {
  struct Dot {
    double value;
    bool is_lower_bound = false;  // drawn as an arrow
  };
  struct Row {
    std::string name;
    std::vector<Dot> dots;
    double mean = NAN;
  };

  std::string title, x_label;
  std::vector<Row> rows;
};
std::string draw(const DotChart& chart);

struct BarChart {
  std::string title, x_label;
  std::vector<std::pair<std::string, double>> bars;
};
std::string draw(const BarChart& chart);

}  // namespace tapeformer
