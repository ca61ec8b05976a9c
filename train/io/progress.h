#pragma once

// What a command tells the person who waits for it, on standard error.

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace tapeformer {

// A line that stays.
void note(const std::string& line);

// On a terminal, one line that is redrawn. Elsewhere, a plain line every ten seconds.
void show_status(const std::string& line);

// While it lives, neither says anything. It is for the ranks that would repeat the leader.
class Silence {
 public:
  explicit Silence(bool wanted);
  ~Silence();
  Silence(const Silence&) = delete;
  Silence& operator=(const Silence&) = delete;

 private:
  bool was_silent_;
};

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

std::string format_duration(double seconds);  // 1h 05m, 3m 20s, 12s
std::string with_commas(int64_t number);
std::string first_few(const std::vector<std::string>& items);  // a, b, c and 9 more

}  // namespace tapeformer
