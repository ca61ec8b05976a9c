#include "train/io/progress.h"

#include <fmt/ranges.h>

#include <cmath>
#include <utility>

namespace tapeformer {
namespace {

thread_local Listener* listener = nullptr;

}  // namespace

Listener::Listener() : outer_(std::exchange(listener, this)) {}
Listener::~Listener() { listener = outer_; }

void Listener::on_note(const std::string& line) {
  if (outer_ != nullptr) outer_->on_note(line);
}

void Listener::on_status(const std::string& line) {
  if (outer_ != nullptr) outer_->on_status(line);
}

int Listener::stop_requests() { return outer_ != nullptr ? outer_->stop_requests() : 0; }

void note(const std::string& line) {
  if (listener != nullptr) listener->on_note(line);
}

void show_status(const std::string& line) {
  if (listener != nullptr) listener->on_status(line);
}

int stop_requests() { return listener != nullptr ? listener->stop_requests() : 0; }

void check_for_stop() {
  if (stop_requests() > 0) throw Stopped();
}

void Silence::on_note(const std::string& line) {
  if (!wanted_) Listener::on_note(line);
}

void Silence::on_status(const std::string& line) {
  if (!wanted_) Listener::on_status(line);
}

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
