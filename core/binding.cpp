#include "core/binding.h"

#include <omp.h>

#include <atomic>
#include <set>

#include "core/platform.h"

namespace tapeformer {
namespace {

std::atomic<bool> ignores_binding = false;

}  // namespace

// OpenMP makes its places from the cores that the process started with. Without binding it has
// none.
std::vector<int> process_cores() {
  std::vector<int> ids = platform::allowed_processors();
  std::set<int> cores(ids.begin(), ids.end());
  for (int place = 0; place < omp_get_num_places(); ++place) {
    ids.resize(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    cores.insert(ids.begin(), ids.end());
  }
  return {cores.begin(), cores.end()};
}

void ignore_thread_binding() {
  ignores_binding = omp_get_num_places() > 0;
  unbind_if_asked();
}

void unbind_if_asked() {
  thread_local bool unbound = false;
  if (!ignores_binding || unbound) return;
  platform::run_thread_on(process_cores());
  unbound = true;
}

UnboundThread::UnboundThread() : outer_cores_(platform::allowed_processors()) {
  platform::run_thread_on(process_cores());
}

UnboundThread::~UnboundThread() { platform::run_thread_on(outer_cores_); }

}  // namespace tapeformer
