#include "core/machine.h"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <fstream>
#include <string>
#include <vector>

namespace tapeformer {
namespace {

namespace fs = std::filesystem;

int core_limit = INT_MAX;

// The folders whose limits bind this process: its own group and all above it. Version 1 of cgroups
// has a tree for each controller, which a container sees from its own group down.
std::vector<fs::path> control_groups(const fs::path& root, const char* controller) {
  std::vector<fs::path> folders = {root / "sys/fs/cgroup" / controller, root / "sys/fs/cgroup"};
  std::ifstream membership(root / "proc/self/cgroup");
  for (std::string line; std::getline(membership, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const fs::path& name : fs::path(line.substr(4))) folders.push_back(folders.back() / name);
  }
  return folders;
}

}  // namespace

std::optional<int> cpu_quota(const fs::path& root) {
  std::optional<int> cores;
  for (const fs::path& group : control_groups(root, "cpu")) {
    int64_t quota = 0;  // stays 0 where the file is missing or says "max"
    int64_t period = 0;
    std::ifstream(group / "cpu.max") >> quota >> period;
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
    if (quota <= 0 || period <= 0) continue;
    const int allowed = static_cast<int>(std::max<int64_t>(1, quota / period));
    cores = std::min(allowed, cores.value_or(allowed));
  }
  return cores;
}

int available_cores() {
  static const int count = std::min(omp_get_max_threads(), cpu_quota().value_or(INT_MAX));
  return std::min(count, core_limit);
}

void limit_available_cores(int cores) { core_limit = cores; }

int64_t memory_limit_bytes(const fs::path& root) {
  int64_t limit = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& group : control_groups(root, "memory")) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      if (int64_t bytes = 0; std::ifstream(group / name) >> bytes) limit = std::min(limit, bytes);
    }
  }
  return limit;
}

// getrusage would count the memory of whichever process started this one.
int64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kibibytes;
  }
  return kibibytes << 10;
}

}  // namespace tapeformer
