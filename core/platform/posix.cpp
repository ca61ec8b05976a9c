// The platform with no more than POSIX gives, and macOS's spelling where that differs. There is no
// affinity here, and no control group.

#include <dlfcn.h>
#include <sys/resource.h>
#include <unistd.h>
#ifdef __APPLE__
#include <crt_externs.h>
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <numeric>
#include <sstream>
#include <thread>

#include "core/platform.h"

namespace tapeformer::platform {

namespace fs = std::filesystem;

std::vector<int> allowed_processors(pid_t /*process*/) {
  std::vector<int> processors(std::max(1U, std::thread::hardware_concurrency()));
  std::iota(processors.begin(), processors.end(), 0);
  return processors;
}

void run_thread_on(std::span<const int> /*processors*/) {}

int physical_cores(std::span<const int> processors, const fs::path& /*root*/) {
  int cores = static_cast<int>(processors.size());
#ifdef __APPLE__
  // The performance cores alone. An efficiency core is a third as fast, and the rest would wait.
  size_t size = sizeof cores;
  sysctlbyname("hw.perflevel0.physicalcpu", &cores, &size, nullptr, 0);
#endif
  return cores;
}

std::optional<int> cpu_quota(const fs::path& /*root*/) { return std::nullopt; }

int64_t memory_limit_bytes(const fs::path& /*root*/) {
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

int64_t peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
  return usage.ru_maxrss;
#else
  return int64_t{usage.ru_maxrss} << 10;
#endif
}

void prefer_huge_pages(void* /*memory*/, size_t /*bytes*/) {}

// The loader may know the program only by the name that a shell then found on the PATH.
fs::path own_program() {
  static const fs::path program = [] {
    static const char in_this_program = 0;
    Dl_info own{};
    dladdr(&in_this_program, &own);
    const fs::path name = own.dli_fname;
    const char* path = std::getenv("PATH");
    std::istringstream folders(name.has_parent_path() || path == nullptr ? "" : path);
    for (std::string folder; std::getline(folders, folder, ':');) {
      const fs::path file = folder / name;
      if (access(file.c_str(), X_OK) == 0 && !fs::is_directory(file)) return fs::canonical(file);
    }
    return fs::weakly_canonical(fs::absolute(name));
  }();
  return program;
}

fs::path program_folder() { return own_program().parent_path(); }

char** environment() {
#ifdef __APPLE__
  return *_NSGetEnviron();  // a shared library cannot name environ
#else
  return environ;
#endif
}

// An orphan gets another parent.
void end_with_parent() {
  std::thread([parent = getppid()] {
    while (getppid() == parent) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    kill(getpid(), SIGTERM);
  }).detach();
}

FileTimes times_of(const struct stat& status) {
#ifdef __APPLE__
  return {status.st_mtimespec, status.st_ctimespec};
#else
  return {status.st_mtim, status.st_ctim};
#endif
}

}  // namespace tapeformer::platform
