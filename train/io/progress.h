#pragma once

// How long work talks to whoever waits for it: messages go out, and a request to stop comes in.

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "core/error.h"

namespace tapeformer {

// A front end's side of that, for its thread and its scope. With none, nothing is printed and
// nothing stops.
class Listener {
 public:
  Listener();
  virtual ~Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  // By default, each goes to the listener that was there before.
  virtual void on_note(const std::string& line);
  virtual void on_status(const std::string& line);
  // How many times a stop has been asked for. A second request means "and be quick".
  virtual int stop_requests();

 private:
  Listener* outer_;
};

// A line that stays.
void note(const std::string& line);
// A line of progress, which the next one replaces.
void show_status(const std::string& line);
int stop_requests();

// Ends work that has nothing to save.
class Stopped : public Error {
 public:
  Stopped() : Error("stopped") {}
};
// Throws Stopped if a stop has been asked for.
void check_for_stop();

// Drops all messages, if `wanted`. It is for the ranks that would repeat the leader.
class Silence : public Listener {
 public:
  explicit Silence(bool wanted) : wanted_(wanted) {}

  void on_note(const std::string& line) override;
  void on_status(const std::string& line) override;

 private:
  bool wanted_;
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
