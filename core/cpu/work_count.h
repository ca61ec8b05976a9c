#pragma once

#include <cstdint>
#include <vector>

namespace tapeformer::cpu {

struct Work {
  int64_t multiplications = 0;
  int64_t bytes = 0;  // that are packed, copied, written by a product or passed over by a loop
};

// Counts what the kernels do in its scope, as if each thread had an equal core to itself. That
// shows how evenly work is shared out on more cores than the machine has. Meanwhile the threads'
// shares run in turn, on the caller. There may be only one at a time.
class WorkCount {
 public:
  WorkCount();
  ~WorkCount();
  WorkCount(const WorkCount&) = delete;
  WorkCount& operator=(const WorkCount&) = delete;

  // The busiest thread's work in each parallel region, added up, with all the work outside them.
  Work busiest;
  int64_t regions = 0;

  // For kernels and the threads that run them. These do nothing unless there is a count.
  static bool is_open() { return open_ != nullptr; }
  static void add(Work work) {
    if (is_open()) open_->record(work);
  }
  static void charge_to(int thread) {
    if (is_open()) open_->thread_ = thread;
  }
  static void start_region(int threads);
  static void end_region();

 private:
  void record(Work work);

  static inline WorkCount* open_ = nullptr;
  std::vector<Work> by_thread_;  // in a region
  int thread_ = 0;
};

}  // namespace tapeformer::cpu
