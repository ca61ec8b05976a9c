#pragma once

#include <csignal>

namespace tapeformer {

// While this lives, SIGINT and SIGTERM only ask for a stop, so that there is time to save.
class StopSignals {
 public:
  StopSignals();
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  // The signal that came, or 0.
  static int received();

 private:
  struct sigaction interrupt_ {};
  struct sigaction terminate_ {};
};

}  // namespace tapeformer
