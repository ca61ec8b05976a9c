#include "train/lab/plot/svg.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "train/io/text.h"

namespace tapeformer {

std::string escaped(std::string_view text) {
  std::string result;
  for (const char letter : valid_utf8(text)) {
    const auto code = static_cast<uint8_t>(letter);
    if (code < ' ') {
      result += letter == '\n' ? "↵" : to_utf8(0x2400 + code);
    } else if (std::string_view("<>&\"'").find(letter) != std::string_view::npos) {
      result += fmt::format("&#{};", code);
    } else {
      result += letter;
    }
  }
  return result;
}

std::string short_number(double value) {
  if (!std::isfinite(value)) return "not finite";
  const double size = std::abs(value);
  if (size >= 100 && size < 1e5) return fmt::format("{:.0f}", value);
  if (size == 0 || (size >= 1e-3 && size < 100)) return fmt::format("{:.3g}", value + 0.0);
  const double exponent = std::floor(std::log10(size) + 1e-9);
  return fmt::format("{:.3g}e{:.0f}", value / std::pow(10, exponent), exponent);
}

const char* series_colour(size_t index) {
  constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                   "#e69f00", "#56b4e9", "#000000"};
  return kColours[index % kColours.size()];
}

std::string scale_colour(double share) {
  constexpr std::array<std::array<double, 3>, 5> kStops = {
      {{68, 1, 84}, {59, 82, 139}, {33, 145, 140}, {94, 201, 98}, {253, 231, 37}}};
  const double place = 4 * std::clamp(share, 0.0, 1.0);
  const size_t stop = std::min<size_t>(3, static_cast<size_t>(place));
  std::string colour = "#";
  for (size_t channel = 0; channel < 3; ++channel) {
    colour += fmt::format("{:02x}",
                          std::lround(std::lerp(kStops[stop][channel], kStops[stop + 1][channel],
                                                place - static_cast<double>(stop))));
  }
  return colour;
}

Scale Scale::fitting(std::span<const double> values, bool logarithmic) {
  Scale scale{INFINITY, -INFINITY, logarithmic};
  for (const double value : values) {
    if (!scale.shows(value)) continue;
    scale.low = std::min(scale.low, value);
    scale.high = std::max(scale.high, value);
  }
  if (scale.low > scale.high) return {};
  if (scale.high - scale.low <= 1e-3 * std::abs(scale.high)) {  // rounding noise is not a pattern
    const double margin = scale.high == 0 ? 1 : 0.1 * std::abs(scale.high);
    return {scale.low - margin, scale.high + margin};
  }
  return scale;
}

Scale Scale::fitting(std::span<const double> values) {
  const Scale positive = fitting(values, true);
  const Scale linear = fitting(values, false);
  return linear.low >= 0 && positive.logarithmic && positive.high > 30 * positive.low ? positive
                                                                                      : linear;
}

bool Scale::shows(double value) const {
  return std::isfinite(value) && (!logarithmic || value > 0);
}

double Scale::share(double value) const {
  if (!logarithmic) return (value - low) / (high - low);
  return std::log(std::max(value, low / 2) / low) / std::log(high / low);
}

std::vector<double> Scale::ticks(bool whole_numbers) const {
  std::vector<double> marks;
  const auto keep = [&](double value) {
    if (share(value) > -1e-9 && share(value) < 1 + 1e-9) marks.push_back(value);
  };
  if (logarithmic && high > 8 * low) {
    const int decades = static_cast<int>(std::log10(high / low));
    for (int power = static_cast<int>(std::floor(std::log10(low))); power <= std::log10(high);
         power += decades / 5 + 1) {
      keep(std::pow(10, power));
      if (decades < 3) keep(3 * std::pow(10, power));
    }
    return marks;
  }
  const double unit = std::pow(10, std::floor(std::log10((high - low) / 6)));
  double step = 10 * unit;
  for (const double factor : {5, 2, 1}) {
    if ((high - low) / (factor * unit) <= 6) step = factor * unit;
  }
  if (whole_numbers) step = std::max(step, 1.0);
  for (int i = 0; i <= 7; ++i) keep((std::floor(low / step) + i) * step);
  return marks;
}

Svg::Svg(std::string title, double width)
    : title_(std::move(title)),
      width_(std::ceil(width)),
      top_(wrapped_text(8, 20, title_, 0.88 * kWidth, R"(font-weight="bold")") - 4) {}

void Svg::text(double x, double y, std::string_view words, Anchor anchor,
               std::string_view attributes) {
  constexpr std::array kAnchors = {"start", "middle", "end"};
  body_ += fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" {}>{}</text>)", x, y,
                       kAnchors[anchor], attributes, escaped(words));
}

void Svg::upright_text(double x, double y, std::string_view words, Anchor anchor,
                       std::string_view attributes) {
  text(x, y, words, anchor,
       fmt::format(R"x(transform="rotate(-90 {:.1f} {:.1f})" {})x", x, y, attributes));
}

double Svg::wrapped_text(double x, double y, std::string_view words, double width,
                         std::string_view attributes) {
  const auto most = static_cast<size_t>(std::max(4.0, width / kLetterWidth));
  for (; !words.empty(); y += kLineHeight) {
    size_t end = words.size() <= most ? words.size() : words.rfind(' ', most);
    if (end == std::string_view::npos || end == 0) end = most;
    while (end < words.size() && !starts_character(words[end])) ++end;
    text(x, y, words.substr(0, end), kStart, attributes);
    words.remove_prefix(end + (words.substr(end).starts_with(' ') ? 1 : 0));
  }
  return y;
}

void Svg::line(double x1, double y1, double x2, double y2, std::string_view colour) {
  body_ += fmt::format(R"(<path d="M{:.1f} {:.1f}L{:.1f} {:.1f}" stroke="{}"/>)", x1, y1, x2, y2,
                       colour);
}

void Svg::rectangle(double x, double y, double width, double height, std::string_view colour) {
  body_ += fmt::format(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}"/>)",
                       x, y, width, height, colour);
}

bool Svg::is_ours(std::string_view start) {
  return start.find(
             R"(role="img" font-family="Helvetica,Arial,sans-serif" font-size="14" fill="#222">)") !=
         std::string_view::npos;
}

std::string Svg::finish(double height) const {
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} {1:.0f}" width="{0}" height="{1:.0f}" )"
      R"(role="img" font-family="Helvetica,Arial,sans-serif" font-size="14" fill="#222">)"
      R"(<title>{2}</title><rect width="{0}" height="{1:.0f}" fill="#fff"/>{3}</svg>)",
      width_, height, escaped(title_), body_);
}

}  // namespace tapeformer
