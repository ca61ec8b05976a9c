#include "core/cpu/workers.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/cpu/pieces.h"

namespace tapeformer::cpu {
namespace {

using std::chrono::microseconds;

// How long a thread waits before it starts to offer its core to others, and before it sleeps.
struct Patience {
  microseconds yield_after, sleep_after;
};

// Work is likely to come soon, and waking from sleep is slow.
constexpr Patience kForWork = {microseconds(200), microseconds(2000)};
// If the worker is queued on another core, only sleep lets the system move it to this one.
constexpr Patience kForResult = {microseconds(200), microseconds(1000)};

void spin_once() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void Pieces::wait() const {
  constexpr int kSpinsBeforeYielding = 4096;
  for (int64_t spins = 0; done_.load(std::memory_order_acquire) < count_; ++spins)
    spins < kSpinsBeforeYielding ? spin_once() : std::this_thread::yield();
}

class alignas(128) WorkerPool::Worker {
 public:
  explicit Worker(int share) : share_(share) {}

  void offer(Work work, const void* context) {
    work_ = work;
    context_ = context;
    announce(kOffered);
  }

  // Does the offered share on the calling thread, unless another has taken it.
  void attempt() {
    State expected = kOffered;
    if (state_.load() != kOffered || !state_.compare_exchange_strong(expected, kTaken)) return;
    work_(context_, share_);
    announce(kIdle);
  }

  void await_result() {
    await(kForResult, [&] { return state_.load() == kIdle; });
  }

  void serve() {
    while (state_.load() != kDismissed) {
      await(kForWork, [&] { return state_.load() >= kOffered; });
      attempt();
    }
  }

  // A child of fork() has no such thread, and the mutex may be locked for ever.
  void dismiss() {
    if (getpid() == process_) announce(kDismissed);
  }

 private:
  enum State { kIdle, kTaken, kOffered, kDismissed };

  void announce(State state) {
    state_.store(state);
    if (sleepers_.load() == 0) return;
    { const std::lock_guard until_they_sleep(mutex_); }
    changed_.notify_all();
  }

  template <typename Ready>
  void await(const Patience& patience, const Ready& ready) {
    if (ready()) return;
    const auto start = std::chrono::steady_clock::now();
    for (auto now = start; now - start < patience.sleep_after;
         now = std::chrono::steady_clock::now()) {
      for (int spin = 0; spin < 32; ++spin) {
        if (ready()) return;
        spin_once();
      }
      if (now - start > patience.yield_after) std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  std::atomic<State> state_ = kIdle;
  std::atomic<int> sleepers_ = 0;
  Work work_ = nullptr;
  const void* context_ = nullptr;
  const int share_;
  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
};

WorkerPool::~WorkerPool() {
  for (const auto& worker : workers_) worker->dismiss();
}

void WorkerPool::run(int shares, Work work, const void* context) {
  const auto helpers = static_cast<size_t>(shares - 1);
  while (workers_.size() < helpers) {
    auto worker = std::make_shared<Worker>(static_cast<int>(workers_.size()) + 1);
    std::thread([worker] { worker->serve(); }).detach();
    workers_.push_back(std::move(worker));
  }
  for (size_t i = 0; i < helpers; ++i) workers_[i]->offer(work, context);
  work(context, 0);
  for (size_t i = 0; i < helpers; ++i) workers_[i]->attempt();
  for (size_t i = 0; i < helpers; ++i) workers_[i]->await_result();
}

}  // namespace tapeformer::cpu
