#include "train/io/progress.h"

#include <fmt/ranges.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>
#include <utility>

namespace tapeformer {
namespace {

constexpr std::string_view kClearLine = "\r\x1b[K";

bool status_is_drawn = false;
bool is_silent = false;
Stopwatch since_last_line;

// A closed pipe or a full disk behind standard error is no reason to stop training.
void write_error_stream(const std::string& text) {
  if (!is_silent) std::fwrite(text.data(), 1, text.size(), stderr);
  since_last_line = {};
}

}  // namespace

void note(const std::string& line) {
  write_error_stream(
      fmt::format("{}{}\n", std::exchange(status_is_drawn, false) ? kClearLine : "", line));
}

void show_status(const std::string& line) {
  static const bool terminal = isatty(STDERR_FILENO) != 0;
  if (since_last_line.seconds() < (terminal ? 0.1 : 10)) return;
  if (!terminal) return note(line);
  winsize window{};  // a line that wraps cannot be redrawn
  ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
  write_error_stream(
      fmt::format("{}{}", kClearLine, line.substr(0, window.ws_col > 0 ? window.ws_col - 1 : 79)));
  status_is_drawn = true;
}

Silence::Silence(bool wanted) : was_silent_(std::exchange(is_silent, wanted)) {}
Silence::~Silence() { is_silent = was_silent_; }

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole >= 3600) return fmt::format("{}h {:02}m", whole / 3600, whole / 60 % 60);
  return whole >= 60 ? fmt::format("{}m {:02}s", whole / 60, whole % 60)
                     : fmt::format("{}s", whole);
}

std::string first_few(const std::vector<std::string>& items) {
  const int64_t shown = items.size() > 4 ? 3 : std::ssize(items);
  const int64_t more = std::ssize(items) - shown;
  return fmt::format("{}{}", fmt::join(items.begin(), items.begin() + shown, ", "),
                     more > 0 ? fmt::format(" and {} more", more) : "");
}

std::string with_commas(int64_t number) {
  std::string digits = std::to_string(number);
  for (int64_t i = std::ssize(digits) - 3; i > 0; i -= 3) digits.insert(i, ",");
  return digits;
}

}  // namespace tapeformer
