#pragma once

// Under OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY, OpenMP binds each thread to a core, and
// the first thread before main() starts. Every process counts from the same core, so processes
// that share a host have to undo that.

#include <vector>

namespace tapeformer {

// The cores that this process may run on, although the calling thread may be bound to one of them.
std::vector<int> process_cores();

// From now on, the caller and the kernels' threads may run on any of process_cores().
void ignore_thread_binding();
// Carries that out for the calling thread. Each of the kernels' threads calls it before its work.
void unbind_if_asked();

// For its scope, the calling thread may run on any of process_cores(). A process that it starts
// inherits that.
class UnboundThread {
 public:
  UnboundThread();
  ~UnboundThread();
  UnboundThread(const UnboundThread&) = delete;
  UnboundThread& operator=(const UnboundThread&) = delete;

 private:
  std::vector<int> outer_cores_;
};

}  // namespace tapeformer
