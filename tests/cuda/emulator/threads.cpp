// Runs the threads of a kernel as fibers, one block at a time. This file is compiled without
// sanitizers, and tells any that the program has about the fibers, so only kernels are judged.

#include <sanitizer/asan_interface.h>
#include <sanitizer/tsan_interface.h>
#include <sys/mman.h>
#include <vector_types.h>

#include <boost/context/detail/fcontext.hpp>
#include <cstdlib>

#include "tests/cuda/emulator/emulator.h"

#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber
#pragma weak __tsan_create_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_switch_to_fiber
#pragma weak __tsan_acquire
#pragma weak __tsan_release

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {
namespace {

namespace context = boost::context::detail;

// The limits that every chip from sm_80 on allows.
constexpr unsigned kMostThreads = 1024;
constexpr size_t kMostSharedBytes = 99 << 10;
constexpr size_t kStackBytes = 128 << 10;

// Where a thread has stopped. All those of a warp, and then of a block, must agree.
struct Stop {
  enum { kInWarpOp, kAtBarrier, kFinished } kind;
  int line;
  WarpOp op;
  bool operator==(const Stop&) const = default;
};

struct Fiber {
  context::fcontext_t place = nullptr;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  void* tsan = nullptr;
  Stop stop;
  Lane* lane;
  Copy* copies = nullptr;  // at the far end of the stack
  size_t copy_count = 0;
};

// Blocks take two of these in turn, so ThreadSanitizer sees neighbouring blocks as concurrent. It
// orders accesses by the tokens, of which there are two so that a thread that is ahead tells the
// rest of its block nothing.
struct Multiprocessor {
  Fiber threads[kMostThreads];
  alignas(16) char shared[kMostSharedBytes];
  char barrier_tokens[2], finish_tokens[2];
  unsigned barriers = 0, blocks = 0;
};

Multiprocessor processors[2];
Multiprocessor* processor;
Fiber host;
Fiber* running;
const std::function<void()>* kernel_body;
size_t shared_size;
char launch_token;

void publish(char& token) {
  if (&__tsan_release != nullptr) __tsan_release(&token);
}
void observe(char& token) {
  if (&__tsan_acquire != nullptr) __tsan_acquire(&token);
}

// Finishes a switch, on the fiber that it came to.
void arrive(context::transfer_t from, void* fake_stack) {
  auto& left = *static_cast<Fiber*>(from.data);
  left.place = from.fctx;
  if (&__sanitizer_finish_switch_fiber != nullptr)
    __sanitizer_finish_switch_fiber(fake_stack, &left.stack, &left.stack_bytes);
}

void switch_fiber(Fiber& from, Fiber& to) {
  void* fake_stack = nullptr;
  if (&__sanitizer_start_switch_fiber != nullptr)
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  if (&__tsan_switch_to_fiber != nullptr)
    __tsan_switch_to_fiber(to.tsan, __tsan_switch_to_fiber_no_sync);
  const context::transfer_t back = context::jump_fcontext(to.place, &from);
  arrive(back, fake_stack);
}

void stop_at(Stop stop) {
  running->stop = stop;
  switch_fiber(*running, host);
}

void thread_main(context::transfer_t from) {
  arrive(from, nullptr);
  while (true) {
    observe(launch_token);
    observe(processor->finish_tokens[(processor->blocks + 1) % 2]);
    (*kernel_body)();
    if (running->copy_count > 0) fault("a thread ends without waiting for its copies");
    publish(processor->finish_tokens[processor->blocks % 2]);
    stop_at({Stop::kFinished});
  }
}

void run_thread(unsigned index) {
  Fiber& fiber = *(running = &processor->threads[index]);
  if (fiber.place == nullptr) {
    auto* stack = static_cast<char*>(
        mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    const size_t used =
        kStackBytes - index % 32 * 448;  // so that their tops are not in one set of the cache
    fiber = {context::make_fcontext(stack + used, used, thread_main), stack, kStackBytes};
    fiber.copies = reinterpret_cast<Copy*>(stack);
    if (&__tsan_create_fiber != nullptr) fiber.tsan = __tsan_create_fiber(0);
  }
  threadIdx = {index, 0, 0};
  switch_fiber(host, fiber);
}

// The i-th of `count` lanes, warps or blocks to run.
unsigned in_order(unsigned i, unsigned count) {
  static const bool reversed = std::getenv("TAPEFORMER_EMULATOR_REVERSED") != nullptr;
  return reversed ? count - 1 - i : i;
}

Stop common_stop(const Fiber* threads, unsigned count) {
  for (unsigned i = 1; i < count; ++i) {
    if (threads[i].stop != threads[0].stop)
      fault("threads diverge at a barrier or a warp operation");
  }
  return threads[0].stop;
}

// A warp runs as far as it can before the next one starts, which is the worst that a GPU may do.
void run_warp(unsigned first) {
  while (true) {
    for (unsigned i = 0; i < 32; ++i) run_thread(first + in_order(i, 32));
    const Stop stop = common_stop(processor->threads + first, 32);
    if (stop.kind != Stop::kInWarpOp) return;
    Lane* lanes[32];
    for (unsigned i = 0; i < 32; ++i) lanes[i] = processor->threads[first + i].lane;
    carry_out(stop.op, lanes);
  }
}

void run_block() {
  spoil(processor->shared, shared_size, kMostSharedBytes);
  do {
    for (unsigned i = 0; i < blockDim.x / 32; ++i) run_warp(32 * in_order(i, blockDim.x / 32));
    ++processor->barriers;
  } while (common_stop(processor->threads, blockDim.x).kind != Stop::kFinished);
  ++processor->blocks;
}

}  // namespace

void launch(int64_t blocks, unsigned threads, size_t shared_bytes, std::function<void()> kernel) {
  if (blocks < 1 || blocks > INT32_MAX) fault("a grid is empty, or too large");
  if (threads == 0 || threads % 32 != 0 || threads > kMostThreads)
    fault("a block must be 1 to 32 whole warps");
  if (shared_bytes > kMostSharedBytes) fault("a block asks for too much shared memory");
  submit([=, kernel = std::move(kernel)] {
    gridDim = dim3(static_cast<unsigned>(blocks));
    blockDim = dim3(threads);
    shared_size = shared_bytes;
    kernel_body = &kernel;
    if (&__tsan_get_current_fiber != nullptr) host.tsan = __tsan_get_current_fiber();
    publish(launch_token);
    for (unsigned i = 0; i < gridDim.x; ++i) {
      blockIdx = {in_order(i, gridDim.x), 0, 0};
      processor = &processors[i % 2];
      run_block();
    }
    for (Multiprocessor& each : processors) {
      for (char& token : each.finish_tokens) observe(token);
    }
  });
}

void barrier(int line) {
  char& token = processor->barrier_tokens[processor->barriers % 2];
  publish(token);
  stop_at({Stop::kAtBarrier, line});
  observe(token);
}

void meet(WarpOp op, int line, Lane& own) {
  running->lane = &own;
  stop_at({Stop::kInWarpOp, line, op});
}

void* shared_memory(size_t least_bytes) {
  if (least_bytes > shared_size) fault("a launch asks for too little shared memory");
  return processor->shared;
}

void check_shared(const void* place, size_t alignment) {
  const auto offset =
      reinterpret_cast<uintptr_t>(place) - reinterpret_cast<uintptr_t>(processor->shared);
  if (offset >= shared_size || offset % alignment != 0)
    fault("ldmatrix and cp.async need an aligned place in shared memory");
}

void begin_copy(const Copy& copy) {
  constexpr size_t kMostCopies = 128;
  if (running->copy_count == kMostCopies) fault("a thread has too many copies under way");
  running->copies[running->copy_count++] = copy;
}

Copy take_copy() {
  return running->copy_count > 0 ? running->copies[--running->copy_count] : Copy();
}

}  // namespace emulator
