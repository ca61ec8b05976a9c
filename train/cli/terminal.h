#pragma once

#include <csignal>
#include <vector>

#include "train/io/progress.h"

namespace tapeformer::cli {

// Shows messages on standard error. On a terminal, progress is one line that is redrawn. Elsewhere
// it is a plain line every ten seconds.
class Terminal : public Listener {
 public:
  void on_note(const std::string& line) override;
  void on_status(const std::string& line) override;

 private:
  void write(const std::string& text);

  bool status_is_drawn_ = false;
  Stopwatch since_last_line_;
};

// In its scope, the signals that would end the process only ask for a stop, so that there is time
// to save and to clean up. So does a closed pipe.
class StopSignals : public Listener {
 public:
  StopSignals();
  ~StopSignals() override;

  int stop_requests() override;
  // The first signal that came, or 0.
  static int received();

 private:
  std::vector<std::pair<int, struct sigaction>> replaced_;
  Stopwatch since_look_at_pipe_;
};

}  // namespace tapeformer::cli
