#include "train/lab/plot/figures.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "train/io/text.h"

namespace tapeformer {
namespace {

constexpr std::string_view kGridColour = "#e2e2e2";
constexpr std::string_view kAxisColour = "#666";

template <typename T>
double real(T count) {
  return static_cast<double>(count);
}

double width_of(std::string_view text) {
  return Svg::kLetterWidth * real(std::ranges::count_if(text, starts_character));
}

double widest(const std::vector<std::string>& labels) {
  double width = 0;
  for (const std::string& label : labels) width = std::max(width, width_of(label));
  return width;
}

// A rectangle of the figure, and the scales along its sides.
struct Plot {
  double left, top, right, bottom;
  Scale x, y;

  double across(double value) const { return std::lerp(left, right, x.share(value)); }
  double up(double value) const {
    return std::lerp(bottom, top, std::clamp(y.share(value), 0.0, 1.0));
  }
  bool shows(const LineChart::Point& point) const { return x.shows(point.x) && y.shows(point.y); }
};

// Colour is never the only difference between neighbouring lines.
std::string stroke_of(size_t index) {
  constexpr std::array kDashes = {"none", "7 3", "2 2", "9 3 2 3"};
  return fmt::format(R"(stroke="{}" stroke-dasharray="{}")", series_colour(index),
                     kDashes[index % kDashes.size()]);
}

constexpr std::string_view kReferenceStroke = R"(stroke="#999" stroke-dasharray="4 4")";

void add_path(Svg& svg, const std::string& path, std::string_view stroke) {
  svg.add(fmt::format(R"(<path d="{}" fill="none" stroke-width="2" stroke-linejoin="round" {}/>)",
                      path, stroke));
}

// An empty colour leaves out the band and the dots.
void draw_series(Svg& svg, const Plot& plot, const std::vector<LineChart::Point>& points,
                 std::string_view stroke, std::string_view colour) {
  const auto shown = [&](const LineChart::Point& point) { return plot.shows(point); };
  for (auto first = std::ranges::find_if(points, shown); first != points.end();) {
    const auto end = std::find_if_not(first, points.end(), shown);
    std::string line;
    std::string upper;
    std::string lower;
    for (auto point = first; point != end; ++point) {
      const auto at = [&](double y) {
        return fmt::format("{:.1f},{:.1f} ", plot.across(point->x), plot.up(y));
      };
      line += at(point->y);
      if (std::isfinite(point->low) && std::isfinite(point->high)) {
        upper += at(point->high);
        lower.insert(0, at(point->low));
      }
      if (colour.empty() || (points.size() > 16 && end - first > 1)) continue;
      svg.add(fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5" fill="{}"/>)",
                          plot.across(point->x), plot.up(point->y), colour));
    }
    if (!upper.empty()) {
      svg.add(fmt::format(R"(<path d="M{}{}Z" fill="{}" opacity=".18"/>)", upper, lower, colour));
    }
    add_path(svg, "M" + line, stroke);
    first = std::find_if(end, points.end(), shown);
  }
}

// Lays entries out from left to right, and then on further lines.
class Legend {
 public:
  Legend(Svg& svg, double y) : svg_(svg), y_(y) {}

  // Writes the name, and returns where its symbol goes.
  std::pair<double, double> add(const std::string& name) {
    const double width = 44 + width_of(name);
    if (x_ > kMargin && x_ + width > Svg::kWidth) {
      x_ = kMargin;
      y_ = std::max(bottom_, y_ + Svg::kLineHeight);
    }
    bottom_ = svg_.wrapped_text(x_ + 30, y_, name, Svg::kWidth - x_ - 36);
    return {std::exchange(x_, x_ + width), y_ - 5};
  }
  double bottom() const { return std::max(y_, bottom_) - 6; }

 private:
  static constexpr double kMargin = 12;
  Svg& svg_;
  double x_ = kMargin, y_, bottom_ = 0;
};

void draw_mark(Svg& svg, double x, double y, OutcomeGrid::Mark mark) {
  constexpr std::array kShapes = {
      R"(m-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0" fill="#0072b2")",
      R"(m-5-5h10v10h-10z" fill="#e69f00")",
      R"(m-4.5-4.5l9 9m0-9l-9 9" stroke="#a02800" stroke-width="2.5")",
      R"(m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0" fill="none" stroke="#666")"};
  svg.add(fmt::format(R"(<path d="M{:.1f} {:.1f}{}/>)", x, y, kShapes[mark]));
}

void draw_colour_bar(Svg& svg, const Plot& plot, const Scale& scale) {
  constexpr int kBands = 32;
  const double height = (plot.bottom - plot.top) / kBands;
  for (int band = 0; band < kBands; ++band) {
    svg.rectangle(plot.right + 8, plot.bottom - (band + 1) * height, 10, height + 0.5,
                  scale_colour((band + 0.5) / kBands));
  }
  for (const double tick : scale.ticks()) {
    svg.text(plot.right + 22, std::lerp(plot.bottom, plot.top, scale.share(tick)) + 4,
             short_number(tick));
  }
}

}  // namespace

std::string draw(const LineChart& chart) {
  std::vector<double> xs;
  std::vector<double> ys;
  for (const LineChart::Series& series : chart.series) {
    for (const LineChart::Point& point : series.points) {
      xs.push_back(point.x);
      ys.insert(ys.end(), {point.y, point.low, point.high});
    }
  }
  if (chart.reference) ys.push_back(chart.reference->points.front().y);
  Svg svg(chart.title);
  const Plot plot{
      72,
      svg.top() + 4,
      Svg::kWidth - 24,
      svg.top() + 214,
      Scale::fitting(xs, chart.logarithmic_x),
      chart.y_scale.value_or(chart.logarithmic_y ? Scale::fitting(ys) : Scale::fitting(ys, false))};
  std::ranges::sort(xs);
  xs.erase(std::unique(xs.begin(), xs.end()), xs.end());
  std::erase_if(xs, [&](double x) { return !plot.x.shows(x); });
  for (const double tick :
       chart.logarithmic_x&& xs.size() <= 7
           ? xs
           : plot.x.ticks(!chart.logarithmic_x && !xs.empty() && xs.back() > 1)) {
    svg.line(plot.across(tick), plot.top, plot.across(tick), plot.bottom + 4, kGridColour);
    svg.text(plot.across(tick), plot.bottom + 19, short_number(tick), Svg::kMiddle);
  }
  for (const double tick : plot.y.ticks()) {
    svg.line(plot.left - 4, plot.up(tick), plot.right, plot.up(tick), kGridColour);
    svg.text(plot.left - 7, plot.up(tick) + 5, short_number(tick), Svg::kEnd);
  }
  svg.line(plot.left, plot.top, plot.left, plot.bottom, kAxisColour);
  svg.line(plot.left, plot.bottom, plot.right, plot.bottom, kAxisColour);
  const auto labelled = [](const std::string& label, const Scale& scale) {
    return label + (scale.logarithmic ? ", log scale" : "");
  };
  svg.text((plot.left + plot.right) / 2, plot.bottom + 38, labelled(chart.x_label, plot.x),
           Svg::kMiddle);
  svg.upright_text(18, (plot.top + plot.bottom) / 2, labelled(chart.y_label, plot.y));

  Legend legend(svg, plot.bottom + 60);
  const auto add = [&](const LineChart::Series& series, std::string_view stroke,
                       std::string_view colour) {
    draw_series(svg, plot, series.points, stroke, colour);
    if (series.name.empty()) return;
    const auto [x, y] = legend.add(series.name);
    add_path(svg, fmt::format("M{:.1f} {:.1f}h24", x, y), stroke);
  };
  for (size_t i = 0; i < chart.series.size(); ++i)
    add(chart.series[i], stroke_of(i), series_colour(i));
  if (chart.reference) {
    const double y = chart.reference->points.front().y;
    add({chart.reference->name, {{plot.x.low, y}, {plot.x.high, y}}}, kReferenceStroke, "");
  }
  return svg.finish(legend.bottom());
}

std::string draw(const HeatMap& map) {
  Svg svg(map.title + (map.scale.logarithmic ? ", log scale" : ""));
  const double left = 42 + widest(map.rows);
  const double height = map.labels_are_tokens ? std::max(150.0, 16 * real(map.rows.size())) : 170;
  const Plot plot{left, svg.top() + 4, Svg::kWidth - 72, svg.top() + 4 + height};
  const double cell_width = (plot.right - plot.left) / real(map.columns.size());
  const double cell_height = height / real(map.rows.size());

  // One path for each shade keeps a page with many maps small.
  constexpr double kShades = 47;
  std::map<int64_t, std::string> paths;
  for (size_t row = 0; row < map.rows.size(); ++row) {
    for (size_t column = 0; column < map.columns.size(); ++column) {
      const double value = map.values[row][column];
      if (!std::isfinite(value)) continue;
      const int64_t shade = std::llround(kShades * std::clamp(map.scale.share(value), 0.0, 1.0));
      paths[shade] += fmt::format("M{} {}h1v1h-1z", column, row);
    }
  }
  svg.add(fmt::format(
      R"x(<g shape-rendering="crispEdges" transform="translate({:.1f} {:.1f}) scale({:.3f} {:.3f})">)x",
      plot.left, plot.top, cell_width, cell_height));
  for (const auto& [shade, path] : paths) {
    svg.add(fmt::format(R"(<path fill="{}" d="{}"/>)", scale_colour(real(shade) / kShades), path));
  }
  svg.add("</g>");
  svg.line(plot.left, plot.top, plot.left, plot.bottom, kAxisColour);
  svg.line(plot.left, plot.bottom, plot.right, plot.bottom, kAxisColour);

  const auto every = [&](double needed, double cell) {
    return map.labels_are_tokens ? 1 : static_cast<size_t>(std::ceil(needed / cell));
  };
  for (size_t row = 0; row < map.rows.size(); row += every(20, cell_height)) {
    const size_t shown = map.rows.size() - 1 - row;  // counted from the bottom
    svg.text(plot.left - 5, plot.top + (real(shown) + 0.5) * cell_height + 5, map.rows[shown],
             Svg::kEnd);
  }
  for (size_t column = 0; column < map.columns.size();
       column += every(widest(map.columns) + 24, cell_width)) {
    const double x = plot.left + (real(column) + 0.5) * cell_width;
    if (map.labels_are_tokens) {
      svg.upright_text(x + 5, plot.bottom + 5, map.columns[column], Svg::kEnd);
    } else {
      svg.text(x, plot.bottom + 18, map.columns[column], Svg::kMiddle);
    }
  }
  const double bottom = plot.bottom + 24 + (map.labels_are_tokens ? widest(map.columns) : 14);
  svg.text((plot.left + plot.right) / 2, bottom, map.x_label, Svg::kMiddle);
  svg.upright_text(18, (plot.top + plot.bottom) / 2, map.y_label);
  draw_colour_bar(svg, plot, map.scale);
  return svg.finish(bottom + 10);
}

std::string draw(const OutcomeGrid& grid) {
  constexpr std::array kNames = {"trained", "stalled", "diverged", "failed or unfinished"};
  constexpr std::array kFills = {"#e3f0f8", "#fdf1d6", "#f9dfd6", "#f1f1f1"};
  Svg svg(grid.title);
  const double left = 16 + std::min(150.0, std::max(widest(grid.rows), width_of(grid.y_label) / 2));
  const double width = (Svg::kWidth - 8 - left) / real(grid.columns.size());
  const auto per_line = static_cast<size_t>(std::max(1.0, (width - 6) / 14));
  svg.text(left + (Svg::kWidth - left) / 2, svg.top() + 12, grid.x_label, Svg::kMiddle,
           R"(font-style="italic")");
  double y = svg.wrapped_text(8, svg.top() + 30, grid.y_label, left - 8, R"(font-style="italic")");
  for (size_t column = 0; column < grid.columns.size(); ++column) {
    const double indent = std::max(0.0, width - width_of(grid.columns[column])) / 2;
    y = std::max(y, svg.wrapped_text(left + real(column) * width + indent, svg.top() + 30,
                                     grid.columns[column], width));
  }
  y -= 10;
  std::array<bool, kNames.size()> used{};
  for (size_t row = 0; row < grid.rows.size(); ++row) {
    size_t most = 1;
    for (const OutcomeGrid::Cell& cell : grid.cells[row]) most = std::max(most, cell.runs.size());
    const size_t lines = (most + per_line - 1) / per_line;
    const double height = std::max(32 + 14 * real(lines),
                                   svg.wrapped_text(8, y + 27, grid.rows[row], left - 12) - y - 8);
    for (size_t column = 0; column < grid.columns.size(); ++column) {
      const OutcomeGrid::Cell& cell = grid.cells[row][column];
      if (cell.runs.empty()) continue;
      const double x = left + real(column) * width;
      svg.rectangle(x + 1, y + 1, width - 2, height - 2,
                    kFills[*std::ranges::max_element(cell.runs)]);
      if (std::isfinite(cell.loss)) {
        svg.text(x + width / 2, y + 19,
                 cell.loss < 10 ? fmt::format("{:.2f}", cell.loss) : short_number(cell.loss),
                 Svg::kMiddle);
      }
      const double first = x + width / 2 - 7 * (real(std::min(per_line, cell.runs.size())) - 1);
      for (size_t i = 0; i < cell.runs.size(); ++i) {
        draw_mark(svg, first + 14 * real(i % per_line), y + 32 + 14 * real(i / per_line),
                  cell.runs[i]);
        used[cell.runs[i]] = true;
      }
    }
    y += height;
  }
  Legend legend(svg, y + 22);
  for (size_t mark = 0; mark < kNames.size(); ++mark) {
    if (!used[mark]) continue;
    const auto [x, middle] = legend.add(kNames[mark]);
    draw_mark(svg, x + 18, middle, static_cast<OutcomeGrid::Mark>(mark));
  }
  return svg.finish(legend.bottom());
}

std::string draw(const BarChart& chart) {
  constexpr double kRow = 20;
  Svg svg(chart.title);
  std::vector<double> values = {0};
  std::vector<std::string> names;
  for (const auto& [name, value] : chart.bars) {
    names.push_back(name);
    values.push_back(value);
  }
  const Plot plot{24 + widest(names), svg.top(), Svg::kWidth - 24,
                  svg.top() + kRow * real(names.size()), Scale::fitting(values, false)};
  for (const double tick : plot.x.ticks()) {
    svg.line(plot.across(tick), plot.top, plot.across(tick), plot.bottom + 4,
             tick == 0 ? kAxisColour : kGridColour);
    svg.text(plot.across(tick), plot.bottom + 19, short_number(tick), Svg::kMiddle);
  }
  double y = plot.top;
  for (const auto& [name, value] : chart.bars) {
    svg.text(plot.left - 12, y + 15, name, Svg::kEnd);
    if (std::isfinite(value)) {
      svg.rectangle(plot.across(std::min(0.0, value)), y + 3,
                    std::abs(plot.across(value) - plot.across(0)), kRow - 6,
                    series_colour(value < 0 ? 1 : 0));
    }
    y += kRow;
  }
  svg.text((plot.left + plot.right) / 2, plot.bottom + 38, chart.x_label, Svg::kMiddle);
  return svg.finish(plot.bottom + 48);
}

}  // namespace tapeformer
