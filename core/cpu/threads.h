#pragma once

#include <cstdint>

#include "core/cpu/pieces.h"
#include "core/device.h"
#include "core/tensor.h"
#include "core/tensor_internals.h"

namespace tapeformer::cpu {

// Makes this thread treat denormal numbers as zero for its scope. The moments of unused weights
// decay into denormals, on which arithmetic can be 100 times slower.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  uint64_t outer_mode_;
};

// How many threads a parallel region gets if it starts here: thread_count(), or only the caller if
// that is in a parallel region already.
int team_size();

// For its scope, OpenMP reports and starts exactly team_size() threads. oneDNN divides its work by
// the reported number, and leaves undone the share of any thread that does not start. Those threads
// also flush denormals. Another library in the process may share them, so all of it is undone
// after.
class ExactTeam {
 public:
  ExactTeam();
  ~ExactTeam();
  ExactTeam(const ExactTeam&) = delete;
  ExactTeam& operator=(const ExactTeam&) = delete;

 private:
  int outer_size_, outer_dynamic_;
};

// One thread's share of a loop.
struct Range {
  int64_t begin, end;
  int thread;
};

// How many threads parallel_for gives to `count` items that each touch about `cost` elements.
int threads_for(int64_t count, int64_t cost);

void run_in_parallel(int threads, const void* body, void (*call)(const void* body, int thread));

// A parallel region: calls body(thread) for each thread, and waits for them all. The calls may run
// one after another. The first exception that one throws is rethrown on the calling thread.
template <typename Body>
void on_threads(int threads, const Body& body) {
  run_in_parallel(threads, &body, [](const void* erased, int thread) {
    (*static_cast<const Body*>(erased))(thread);
  });
}

inline Range share_of(int64_t count, int thread, int threads) {
  return {count * thread / threads, count * (thread + 1) / threads, thread};
}

// Cuts [0, count) into one run for each thread, the same way every time. So sums have a fixed
// order, and a row tends to stay in one core's cache from kernel to kernel.
template <typename Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  const int threads = threads_for(count, cost);
  on_threads(threads, [&](int thread) {
    const Range range = share_of(count, thread, threads);
    WorkCount::add({.bytes = 4 * cost * (range.end - range.begin)});
    body(range);
  });
}

template <typename T = float>
T* address_of(const Tensor& tensor) {
  return static_cast<T*>(TensorInternals::address(tensor));
}

// Sums over the rows of a parallel loop, such as a bias gradient. Each thread adds into a row of
// its own, and `finish` adds those up in order.
class ColumnSums {
 public:
  explicit ColumnSums(int64_t columns);

  // The thread's row, zeroed.
  float* start(int thread);
  void finish(const Destination& out);

 private:
  int64_t columns_, stride_;
  Tensor rows_;
  std::vector<char> started_;
};

}  // namespace tapeformer::cpu
