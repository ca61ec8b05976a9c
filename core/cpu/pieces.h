#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "core/cpu/work_count.h"

namespace tapeformer::cpu {

// Pieces of work for the threads of one parallel region. Each thread starts on an equal run of
// them, and then takes what others have not reached. So a slow or busy core does less, and no
// thread waits for one that has not started. A piece's result must not depend on who computes it.
class Pieces {
 public:
  Pieces(int64_t count, int threads) : count_(count), runs_(count > 0 ? threads : 0) {
    for (int64_t i = 0; i < std::ssize(runs_); ++i) {
      runs_[i].next.store(count * i / threads, std::memory_order_relaxed);
      runs_[i].end = count * (i + 1) / threads;
    }
  }

  // Calls body(piece) until none is left to begin. The body must not throw.
  template <typename Body>
  void take(int thread, const Body& body) {
    const auto threads = static_cast<int>(runs_.size());
    int64_t done = 0;
    for (int i = 0; i < threads; ++i) {
      const int owner = (thread + i) % threads;
      Run& run = runs_[owner];
      WorkCount::charge_to(owner);
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        const int64_t piece = run.next.fetch_add(1, std::memory_order_relaxed);
        if (piece >= run.end) break;
        body(piece);
        ++done;
      }
    }
    WorkCount::charge_to(thread);
    if (done > 0) done_.fetch_add(done, std::memory_order_release);
  }

  // After `take`, waits for the pieces that other threads are still working on.
  void wait() const;

 private:
  struct alignas(128) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

  int64_t count_;
  std::vector<Run> runs_;
  alignas(128) std::atomic<int64_t> done_ = 0;
};

}  // namespace tapeformer::cpu
