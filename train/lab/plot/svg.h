#pragma once

// The drawing surface and the scales under every figure.

#include <span>
#include <string>
#include <vector>

namespace tapeformer {

// Text as it must be written in HTML or SVG. Control characters become their visible symbols.
std::string escaped(std::string_view text);

std::string short_number(double value);  // three digits: 0.00123, 12.3, 1.23e5

// Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
const char* series_colour(size_t index);
// Viridis, at a share from 0 (dark) to 1 (light).
std::string scale_colour(double share);

// Maps values to a share from 0 to 1.
struct Scale {
  double low = 0, high = 1;
  bool logarithmic = false;

  // The range of those values that it can show.
  static Scale fitting(std::span<const double> values, bool logarithmic);
  // The same, logarithmic if they are positive and span more than a factor of 30.
  static Scale fitting(std::span<const double> values);

  bool shows(double value) const;
  double share(double value) const;
  std::vector<double> ticks(bool whole_numbers = false) const;
};

// A figure that stands alone as a file. It is narrow, so that its text is still legible on a phone.
class Svg {
 public:
  static constexpr double kWidth = 460;
  static constexpr double kLineHeight = 18;
  static constexpr double kLetterWidth = 7.4;  // a generous mean

  enum Anchor { kStart, kMiddle, kEnd };

  explicit Svg(std::string title, double width = kWidth);

  // Where the drawing may start, below the title.
  double top() const { return top_; }
  void text(double x, double y, std::string_view words, Anchor anchor = kStart,
            std::string_view attributes = "");
  void upright_text(double x, double y, std::string_view words, Anchor anchor = kMiddle,
                    std::string_view attributes = "");
  // Broken into lines of at most `width`. Returns the y of the line after them.
  double wrapped_text(double x, double y, std::string_view words, double width,
                      std::string_view attributes = "");
  void line(double x1, double y1, double x2, double y2, std::string_view colour);
  void rectangle(double x, double y, double width, double height, std::string_view colour);
  void add(std::string_view element) { body_ += element; }

  std::string finish(double height) const;
  // Whether a file that starts so was made by `finish`.
  static bool is_ours(std::string_view start);

 private:
  std::string title_, body_;
  double width_, top_;
};

}  // namespace tapeformer
