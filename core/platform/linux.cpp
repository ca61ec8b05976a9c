// The platform as Linux shows it, through /proc, /sys, affinity masks and control groups.

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>
#include <string>

#include "core/platform.h"

namespace tapeformer::platform {
namespace {

namespace fs = std::filesystem;

// Whether a list such as "cpu,cpuacct" holds `name`.
bool lists(const std::string& list, const std::string& name) {
  return ("," + list + ",").find("," + name + ",") != std::string::npos;
}

// A folder that shows a tree of control groups, from the group `top` down.
struct GroupMount {
  fs::path folder, top = "/";
};

// Where the tree of a version 1 controller is mounted, or with "" the one tree of version 2.
std::vector<GroupMount> group_mounts(const fs::path& root, const std::string& controller) {
  std::vector<GroupMount> mounts;
  std::ifstream table(root / "proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    // For example: 37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu
    std::istringstream fields(line);
    const std::vector<std::string> words(std::istream_iterator<std::string>(fields), {});
    if (words.size() < 10) continue;
    const std::string& type = words[words.size() - 3];
    if (controller.empty() ? type == "cgroup2"
                           : type == "cgroup" && lists(words.back(), controller))
      mounts.push_back({root / fs::path(words[4]).relative_path(), words[3]});
  }
  return mounts;
}

// The folders whose limits bind this process: its own group and all above it, in version 2 of
// cgroups and in version 1, which has a tree for each controller.
std::vector<fs::path> control_groups(const fs::path& root, const std::string& controller) {
  const fs::path usual = root / "sys/fs/cgroup";
  std::vector<fs::path> folders = {usual, usual / controller};
  std::ifstream membership(root / "proc/self/cgroup");
  // For example "4:cpu,cpuacct:/slurm/uid_1/job_2", or in version 2 "0::/jobs/mine".
  std::string number;
  std::string controllers;
  std::string group;
  while (std::getline(membership, number, ':') && std::getline(membership, controllers, ':') &&
         std::getline(membership, group)) {
    if (!controllers.empty() && !lists(controllers, controller)) continue;
    const std::string tree = controllers.empty() ? "" : controller;
    std::vector<GroupMount> mounts = group_mounts(root, tree);
    if (mounts.empty()) mounts = {{usual / tree}, {usual / controllers}};
    for (const GroupMount& mount : mounts) {
      folders.push_back(mount.folder);
      for (const fs::path& name : fs::path(group).lexically_relative(mount.top)) {
        if (name == "..") break;  // the group is outside what this mount shows
        folders.push_back(folders.back() / name);
      }
    }
  }
  return folders;
}

}  // namespace

std::vector<int> allowed_processors(pid_t process) {
  cpu_set_t set{};
  sched_getaffinity(process, sizeof set, &set);
  std::vector<int> processors;
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &set)) processors.push_back(processor);
  }
  return processors;
}

void run_thread_on(std::span<const int> processors) {
  cpu_set_t set{};
  for (const int processor : processors) CPU_SET(processor, &set);
  sched_setaffinity(0, sizeof set, &set);
}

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

int physical_cores(std::span<const int> processors, const fs::path& root) {
  std::set<std::string> cores;  // each as the list of its processors, such as "3,11"
  for (const int processor : processors) {
    std::string siblings = std::to_string(processor);
    std::ifstream(root / "sys/devices/system/cpu" / ("cpu" + siblings) /
                  "topology/thread_siblings_list") >>
        siblings;
    cores.insert(siblings);
  }
  return static_cast<int>(cores.size());
}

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

void prefer_huge_pages(void* memory, size_t bytes) { madvise(memory, bytes, MADV_HUGEPAGE); }

// This link still starts the running program after a build has replaced its file.
fs::path own_program() { return "/proc/self/exe"; }

fs::path program_folder() { return fs::read_symlink(own_program()).parent_path(); }

char** environment() { return environ; }

void end_with_parent() { prctl(PR_SET_PDEATHSIG, SIGTERM); }

FileTimes times_of(const struct stat& status) { return {status.st_mtim, status.st_ctim}; }

}  // namespace tapeformer::platform
