#include "core/binding.h"

#include <omp.h>

#include <atomic>
#include <vector>

namespace tapeformer {
namespace {

std::atomic<bool> ignores_binding = false;

cpu_set_t thread_cores() {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  return cores;
}

void run_thread_on(const cpu_set_t& cores) { sched_setaffinity(0, sizeof cores, &cores); }

}  // namespace

// OpenMP makes its places from the cores that the process started with. Without binding it has
// none.
cpu_set_t process_cores() {
  cpu_set_t cores = thread_cores();
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    for (const int id : ids) CPU_SET(id, &cores);
  }
  return cores;
}

std::vector<int> processors_in(const cpu_set_t& set) {
  std::vector<int> processors;
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &set)) processors.push_back(processor);
  }
  return processors;
}

void ignore_thread_binding() {
  ignores_binding = omp_get_num_places() > 0;
  unbind_if_asked();
}

void unbind_if_asked() {
  thread_local bool unbound = false;
  if (!ignores_binding || unbound) return;
  run_thread_on(process_cores());
  unbound = true;
}

UnboundThread::UnboundThread() : outer_cores_(thread_cores()) { run_thread_on(process_cores()); }

UnboundThread::~UnboundThread() { run_thread_on(outer_cores_); }

}  // namespace tapeformer
