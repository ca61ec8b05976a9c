#include "train/cli/terminal.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <utility>

namespace tapeformer::cli {
namespace {

constexpr std::string_view kClearLine = "\r\x1b[K";

std::atomic<int> first_signal = 0;
std::atomic<int> signal_count = 0;

// Every later write to a closed pipe raises SIGPIPE again, which is no second request.
void take_signal(int signal) {
  int none = 0;
  if (first_signal.compare_exchange_strong(none, signal) || signal != SIGPIPE) ++signal_count;
}

// SIGPIPE itself comes only with the next write, which may be long after.
bool has_lost_its_reader(int descriptor) {
  pollfd output{.fd = descriptor};
  struct stat status {};
  return poll(&output, 1, 0) == 1 && (output.revents & POLLERR) != 0 &&
         fstat(descriptor, &status) == 0 && S_ISFIFO(status.st_mode);
}

}  // namespace

// A full disk behind standard error is no reason to stop training.
void Terminal::write(const std::string& text) {
  std::fwrite(text.data(), 1, text.size(), stderr);
  since_last_line_ = {};
}

void Terminal::on_note(const std::string& line) {
  write(fmt::format("{}{}\n", std::exchange(status_is_drawn_, false) ? kClearLine : "", line));
}

void Terminal::on_status(const std::string& line) {
  static const bool terminal = isatty(STDERR_FILENO) != 0;
  if (since_last_line_.seconds() < (terminal ? 0.1 : 10)) return;
  if (!terminal) return on_note(line);
  winsize window{};  // a line that wraps cannot be redrawn
  ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
  write(
      fmt::format("{}{}", kClearLine, line.substr(0, window.ws_col > 0 ? window.ws_col - 1 : 79)));
  status_is_drawn_ = true;
}

StopSignals::StopSignals() {
  first_signal = signal_count = 0;
  struct sigaction action {};
  action.sa_handler = take_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal :
       {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU}) {
    struct sigaction before {};
    sigaction(signal, nullptr, &before);
    if (signal == SIGHUP && before.sa_handler == SIG_IGN) continue;  // under nohup
    sigaction(signal, &action, nullptr);
    replaced_.emplace_back(signal, before);
  }
}

StopSignals::~StopSignals() {
  for (const auto& [signal, before] : replaced_) sigaction(signal, &before, nullptr);
}

int StopSignals::stop_requests() {
  if (since_look_at_pipe_.seconds() > 0.005) {
    since_look_at_pipe_ = {};
    if (has_lost_its_reader(STDERR_FILENO)) take_signal(SIGPIPE);
  }
  return signal_count;
}

int StopSignals::received() { return first_signal; }

}  // namespace tapeformer::cli
