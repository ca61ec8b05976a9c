#include "core/machine.h"

#include <omp.h>

#include <algorithm>
#include <climits>
#include <cstdlib>

#include "core/binding.h"
#include "core/platform.h"

namespace tapeformer {
namespace {

int core_limit = INT_MAX;

}  // namespace

// The products keep a core's arithmetic busy, so a second thread on it would only add waiting.
int available_cores() {
  static const int count = [] {
    const bool asked = std::getenv("OMP_NUM_THREADS") != nullptr;
    return std::min({omp_get_max_threads(), platform::cpu_quota().value_or(INT_MAX),
                     asked ? INT_MAX : std::max(1, platform::physical_cores(process_cores()))});
  }();
  return std::min(count, core_limit);
}

void limit_available_cores(int cores) { core_limit = cores; }

int& local_rank() {
  static int rank = 0;
  return rank;
}

}  // namespace tapeformer
