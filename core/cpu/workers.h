#pragma once

#include <memory>
#include <vector>

namespace tapeformer::cpu {

// Threads that help one caller, and that cope with a busy machine. OpenMP's barriers wait for every
// thread, and spin while they do, so one that has lost its core stalls the rest. Here the caller
// does any share that a worker has not begun, and whoever waits offers its core to others.
class WorkerPool {
 public:
  using Work = void (*)(const void* context, int share) noexcept;

  WorkerPool() = default;
  ~WorkerPool();
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;

  // Calls work(context, share) once for each share. On an idle machine, a share always goes to the
  // same thread, and the first to the caller.
  void run(int shares, Work work, const void* context);

 private:
  class Worker;
  std::vector<std::shared_ptr<Worker>> workers_;
};

}  // namespace tapeformer::cpu
