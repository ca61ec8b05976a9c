#include "core/cpu/threads.h"

#include <omp.h>
#include <pthread.h>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <utility>

#include "core/binding.h"
#include "core/check.h"
#include "core/cpu/workers.h"
#include "core/kernels.h"
#include "core/machine.h"
#include "core/tasks.h"

namespace tapeformer {
namespace {

// OpenMP keeps its thread count for each calling thread, so this is kept the same way.
thread_local int chosen_thread_count = 0;

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<uint32_t>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1U << 24;
uint64_t float_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t /*mode*/) {}
#endif

void flush_denormals_to_zero() { set_float_mode(float_mode() | kFlushBits); }

// A child of fork() has none of its parent's threads, and OpenMP would wait for them for ever.
bool forked = false;

// OpenMP silently starts fewer threads than it is asked for, under OMP_THREAD_LIMIT or
// OMP_MAX_ACTIVE_LEVELS=0.
int largest_team() {
  return forked || omp_get_max_active_levels() == 0 ? 1 : omp_get_thread_limit();
}

// The mode of one of OpenMP's threads before an ExactTeam changed it.
thread_local uint64_t mode_before_team = 0;

// OpenMP's threads spin for a while after oneDNN has used them, and would take the cores from our
// own. So they also run this many of the loops that follow. Results are the same on either.
constexpr int kLoopsAfterOneDnn = 32;
thread_local int loops_left_to_openmp = 0;

thread_local bool in_parallel_loop = false;

// How many FlushDenormals this thread has open, and its mode outside them.
thread_local int flush_depth = 0;
thread_local uint64_t mode_outside_kernels = 0;

// Calls body() on each thread of an OpenMP team. New threads inherit their maker's floating-point
// mode, and other libraries will use them, so they start in the mode that the program chose.
template <typename Body>
void on_openmp_team(int size, const Body& body) {
  const uint64_t mode = float_mode();
  if (flush_depth > 0) set_float_mode(mode_outside_kernels);
#pragma omp parallel num_threads(size)
  {
    if (omp_get_thread_num() == 0) set_float_mode(mode);
    unbind_if_asked();
    body();
  }
}

struct Loop {
  const void* body;
  void (*call)(const void*, int);
  mutable std::once_flag failed;
  mutable std::exception_ptr failure;
};

void run_share(const void* erased, int share) noexcept {
  const Loop& loop = *static_cast<const Loop*>(erased);
  const bool nested = std::exchange(in_parallel_loop, true);
  try {
    const cpu::FlushDenormals on_this_thread;
    loop.call(loop.body, share);
  } catch (...) {
    std::call_once(loop.failed, [&] { loop.failure = std::current_exception(); });
  }
  in_parallel_loop = nested;
}

}  // namespace

void set_thread_count(int count) {
  check(count >= 0, "the thread count cannot be {}", count);
  [[maybe_unused]] static const int watches_forks =
      pthread_atfork(nullptr, nullptr, [] { forked = true; });
  chosen_thread_count = std::min(count > 0 ? count : available_cores(), largest_team());
}

int thread_count() {
  if (chosen_thread_count == 0) set_thread_count(0);
  return chosen_thread_count;
}

void run_tasks(int64_t count, const std::function<void(int64_t, int)>& body) {
  constexpr int64_t kAlwaysWorthAThread = 1 << 20;
  std::atomic<int64_t> next = 0;
  cpu::parallel_for(count, kAlwaysWorthAThread, [&](cpu::Range range) {
    for (int64_t task = next++; task < count; task = next++) body(task, range.thread);
  });
}

namespace cpu {

FlushDenormals::FlushDenormals() : outer_mode_(float_mode()) {
  if (flush_depth++ == 0) mode_outside_kernels = outer_mode_;
  if ((outer_mode_ & kFlushBits) != kFlushBits) flush_denormals_to_zero();
}

FlushDenormals::~FlushDenormals() {
  --flush_depth;
  if ((outer_mode_ & kFlushBits) != kFlushBits) set_float_mode(outer_mode_);
}

int team_size() {
  return in_parallel_loop || omp_in_parallel() != 0 ? 1 : std::min(thread_count(), largest_team());
}

ExactTeam::ExactTeam() : outer_size_(omp_get_max_threads()), outer_dynamic_(omp_get_dynamic()) {
  omp_set_num_threads(team_size());
  omp_set_dynamic(0);
  on_openmp_team(team_size(), [] {
    mode_before_team = float_mode();
    flush_denormals_to_zero();
  });
  loops_left_to_openmp = kLoopsAfterOneDnn;
}

ExactTeam::~ExactTeam() {
#pragma omp parallel
  set_float_mode(mode_before_team);
  omp_set_num_threads(outer_size_);
  omp_set_dynamic(outer_dynamic_);
}

int threads_for(int64_t count, int64_t cost) {
  constexpr int64_t kElementsWorthAThread = 4096;
  const int64_t worthwhile = std::min(count, count * cost / kElementsWorthAThread);
  return static_cast<int>(std::clamp<int64_t>(worthwhile, 1, thread_count()));
}

void run_in_parallel(int threads, const void* body, void (*call)(const void*, int)) {
  const FlushDenormals on_the_caller;
  if (threads == 1) return call(body, 0);
  const Loop loop{body, call};
  if (WorkCount::is_open() && !in_parallel_loop) {
    WorkCount::start_region(threads);
    for (int share = 0; share < threads; ++share) {
      WorkCount::charge_to(share);
      run_share(&loop, share);
    }
    WorkCount::end_region();
  } else if (team_size() == 1) {
    for (int share = 0; share < threads; ++share) run_share(&loop, share);
  } else if (loops_left_to_openmp > 0 || omp_get_num_places() > 0) {  // or OpenMP is to bind them
    loops_left_to_openmp = std::max(0, loops_left_to_openmp - 1);
    // The whole team starts even when few have work: libgomp ends the threads that a region leaves
    // out, and the next one would pay to start them again.
    on_openmp_team(team_size(), [&] {
      for (int share = omp_get_thread_num(); share < threads; share += omp_get_num_threads())
        run_share(&loop, share);
    });
  } else {
    thread_local WorkerPool pool;
    pool.run(threads, run_share, &loop);
  }
  if (loop.failure) std::rethrow_exception(loop.failure);
}

// Rows lie two cache lines apart, so that no two threads' prefetchers contend for one.
ColumnSums::ColumnSums(int64_t columns)
    : columns_(columns),
      stride_((columns + 47) / 16 * 16),
      rows_(Tensor::empty({thread_count(), stride_})),
      started_(thread_count()) {}

float* ColumnSums::start(int thread) {
  started_[thread] = 1;
  float* row = address_of(rows_) + thread * stride_;
  std::fill_n(row, columns_, 0.0F);
  return row;
}

void ColumnSums::finish(const Destination& out) {
  if (!out) return;
  float* total = address_of(rows_);
  for (size_t thread = 1; thread < started_.size() && started_[thread] != 0; ++thread) {
    const float* row = total + thread * stride_;
    WorkCount::add({.bytes = 4 * columns_});
    for (int64_t i = 0; i < columns_; ++i) total[i] += row[i];
  }
  kernels().combine({.a = rows_.view(0, {columns_}), .out = out});
}

}  // namespace cpu
}  // namespace tapeformer
