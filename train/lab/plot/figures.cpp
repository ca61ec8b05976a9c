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

// With room for DejaVu Sans, the widest font that is likely to stand in for Helvetica.
double width_of(std::string_view text) {
  const std::string letters = valid_utf8(text);
  double width = 0, count = 0;
  for (std::string_view rest = letters; !rest.empty(); ++count) {
    const char32_t letter = take_character(rest);
    const auto is_among = [&](std::u32string_view set) { return set.find(letter) != set.npos; };
    if (is_among(U" !'(),-./:;I[]fijlrt|")) {
      width += 5.2;
    } else if (is_among(U"#%&+<=>@MW^mw~") || letter >= U'\u2e80') {
      width += 13.5;
    } else {
      width += letter >= 'A' && letter <= 'Z' ? 10.5 : 8.9;
    }
  }
  return std::max(width, Svg::kLetterWidth * count);
}

double widest(const std::vector<std::string>& labels) {
  double width = 0;
  for (const std::string& label : labels) width = std::max(width, width_of(label));
  return width;
}

double widest(const std::vector<double>& ticks) {
  double width = 0;
  for (const double tick : ticks) width = std::max(width, width_of(short_number(tick)));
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

// A tick whose label would run into the one before gets none.
void draw_x_ticks(Svg& svg, const Plot& plot, const std::vector<double>& ticks) {
  double free_from = 0;
  for (const double tick : ticks) {
    const double x = plot.across(tick), half = width_of(short_number(tick)) / 2;
    svg.line(x, plot.top, x, plot.bottom + 4, tick == 0 ? kAxisColour : kGridColour);
    if (x - half < free_from) continue;
    svg.text(x, plot.bottom + 19, short_number(tick), Svg::kMiddle);
    free_from = x + half + 4;
  }
}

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
      R"(m-6 5h12l-6-11z" fill="#a8548a")",
      R"(m-5-5h10v10h-10z" fill="#e69f00")",
      R"(m-6 0l6-6 6 6-6 6z" fill="#666")",
      R"(m-6-5h12l-6 11z" fill="#d55e00")",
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
  if (chart.shows_zero) ys.push_back(0);
  Svg svg(chart.title);
  const Scale y =
      chart.y_scale.value_or(chart.logarithmic_y ? Scale::fitting(ys) : Scale::fitting(ys, false));
  const Plot plot{std::max(64.0, 36 + widest(y.ticks())),
                  svg.top() + 4,
                  Svg::kWidth - 24,
                  svg.top() + 214,
                  Scale::fitting(xs, chart.logarithmic_x),
                  y};
  std::ranges::sort(xs);
  xs.erase(std::unique(xs.begin(), xs.end()), xs.end());
  std::erase_if(xs, [&](double x) { return !plot.x.shows(x); });
  const bool at_points = chart.logarithmic_x && xs.size() <= 7;
  draw_x_ticks(svg, plot,
               at_points ? xs : plot.x.ticks(!chart.logarithmic_x && !xs.empty() && xs.back() > 1));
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
    const auto is_shown = [&](const LineChart::Point& point) { return plot.shows(point); };
    if (series.name.empty() || std::ranges::none_of(series.points, is_shown)) return;
    const auto [x, y] = legend.add(series.name);
    add_path(svg, fmt::format("M{:.1f} {:.1f}h24", x, y), stroke);
  };
  for (size_t i = 0; i < chart.series.size(); ++i)
    add(chart.series[i], stroke_of(i), series_colour(i));
  if (chart.reference) {
    LineChart::Series line = *chart.reference;
    if (line.points.size() == 1)
      line.points = {{plot.x.low, line.points[0].y}, {plot.x.high, line.points[0].y}};
    add(line, kReferenceStroke, "");
  }
  for (const LineChart::Point& point : chart.crosses) {
    if (plot.shows(point))
      draw_mark(svg, plot.across(point.x), plot.up(point.y), OutcomeGrid::kDiverged);
  }
  return svg.finish(legend.bottom());
}

std::string draw(const HeatMap& map) {
  // Many tokens get small type, and a wider figure.
  const double zoom =
      map.labels_are_tokens && std::max(map.rows.size(), map.columns.size()) > 18 ? 0.5 : 1;
  const double token = map.labels_are_tokens ? 14 * zoom : 0;
  const double left = 36 + zoom * widest(map.rows), bar = 28 + widest(map.scale.ticks());
  const double width = std::max(Svg::kWidth, left + token * real(map.columns.size()) + bar);
  const double height =
      std::max(170.0, (map.shows_every_row ? 21 : 1.1 * token) * real(map.rows.size()));
  const std::string type = zoom < 1 ? R"(font-size="7")" : "";
  Svg svg(map.title + (map.scale.logarithmic ? ", log scale" : ""), width);
  const Plot plot{left, svg.top() + 4, width - bar, svg.top() + 4 + height};
  const double cell_width = (plot.right - plot.left) / real(map.columns.size());
  const double cell_height = height / real(map.rows.size());

  // One path for each shade, with one box for each run of it, keeps a page with many maps small.
  constexpr double kShades = 47;
  const auto shade_of = [&](double value) {
    return std::isfinite(value)
               ? std::llround(kShades * std::clamp(map.scale.share(value), 0.0, 1.0))
               : -1;
  };
  std::map<int64_t, std::string> paths;
  for (size_t row = 0; row < map.rows.size(); ++row) {
    for (size_t first = 0, end = 0; first < map.columns.size(); first = end) {
      const int64_t shade = shade_of(map.values[row][first]);
      while (end < map.columns.size() && shade_of(map.values[row][end]) == shade) ++end;
      if (shade >= 0) paths[shade] += fmt::format("M{0} {1}h{2}v1h-{2}z", first, row, end - first);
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
    svg.text(plot.left - 5, plot.top + (real(shown) + 0.5) * cell_height + 5 * zoom,
             map.rows[shown], Svg::kEnd, type);
  }
  for (size_t column = 0; column < map.columns.size();
       column += every(widest(map.columns) + 24, cell_width)) {
    const double x = plot.left + (real(column) + 0.5) * cell_width;
    if (map.labels_are_tokens) {
      svg.upright_text(x + 5 * zoom, plot.bottom + 5, map.columns[column], Svg::kEnd, type);
    } else {
      svg.text(x, plot.bottom + 18, map.columns[column], Svg::kMiddle);
    }
  }
  const double bottom =
      plot.bottom + 24 + (map.labels_are_tokens ? zoom * widest(map.columns) : 14);
  svg.text((plot.left + plot.right) / 2, bottom, map.x_label, Svg::kMiddle);
  svg.upright_text(18, (plot.top + plot.bottom) / 2, map.y_label);
  draw_colour_bar(svg, plot, map.scale);
  return svg.finish(bottom + 10);
}

std::string draw(const OutcomeGrid& grid) {
  constexpr std::array kNames = {
      "trained", "overfit", "stalled", "unjudged", "abandoned", "diverged", "failed or unfinished"};
  constexpr std::array kFills = {"#e3f0f8", "#f6e6f0", "#fdf1d6", "#f1f1f1",
                                 "#fbe6d4", "#f9dfd6", "#f1f1f1"};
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
                 cell.loss >= 0.1 && cell.loss < 10 ? fmt::format("{:.2f}", cell.loss)
                                                    : short_number(cell.loss),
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

std::string draw(const DotChart& chart) {
  constexpr double kRow = 22, kMostForNames = 190;
  Svg svg(chart.title);
  std::vector<double> values;
  std::vector<std::string> names;
  for (const DotChart::Row& row : chart.rows) {
    names.push_back(row.name);
    for (const DotChart::Dot& dot : row.dots)
      values.insert(values.end(), {dot.value / 1.3, dot.value * 1.3});
  }
  Plot plot{16 + std::min(kMostForNames, widest(names)), svg.top(), Svg::kWidth - 24, svg.top(),
            Scale::fitting(values, true)};
  std::vector<double> middles;
  for (const std::string& name : names) {
    middles.push_back(plot.bottom + kRow / 2);
    const double next = svg.wrapped_text(8, plot.bottom + 16, name, plot.left - 8);
    plot.bottom = std::max(plot.bottom + kRow, next - 12);
  }
  draw_x_ticks(svg, plot, plot.x.ticks());
  const auto mark = [&](double x, double y, bool is_arrow) {
    svg.add(fmt::format(R"(<path d="M{:.1f} {:.1f}{}" opacity=".7"/>)", x, y,
                        is_arrow ? R"(m0-6v12l10-6z" fill="#009e73)"
                                 : R"(m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0" fill="#0072b2)"));
  };
  bool has_bounds = false;
  for (size_t i = 0; i < chart.rows.size(); ++i) {
    const double y = middles[i], mean = chart.rows[i].mean;
    svg.line(plot.left, y, plot.right, y, kGridColour);
    for (const DotChart::Dot& dot : chart.rows[i].dots) {
      if (plot.x.shows(dot.value)) mark(plot.across(dot.value), y, dot.is_lower_bound);
      has_bounds = has_bounds || dot.is_lower_bound;
    }
    if (plot.x.shows(mean)) svg.rectangle(plot.across(mean) - 1, y - 8, 2, 16, "#222");
  }
  svg.text((plot.left + plot.right) / 2, plot.bottom + 38, chart.x_label + ", log scale",
           Svg::kMiddle);
  Legend legend(svg, plot.bottom + 60);
  const auto [dot_x, dot_y] = legend.add("a seed");
  mark(dot_x + 18, dot_y, false);
  const auto [mean_x, mean_y] = legend.add("their mean");
  svg.rectangle(mean_x + 17, mean_y - 8, 2, 16, "#222");
  if (has_bounds) {
    const auto [x, y] = legend.add("at least");
    mark(x + 14, y, true);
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
  draw_x_ticks(svg, plot, plot.x.ticks());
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
