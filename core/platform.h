#pragma once

// All that differs between operating systems. A build takes one side: platform/linux.cpp, or
// platform/posix.cpp for macOS and any other system.

#include <sys/stat.h>
#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

namespace tapeformer::platform {

// The logical processors that a process may run on, in order. With 0, those of the calling thread.
std::vector<int> allowed_processors(pid_t process = 0);
// Holds the calling thread to these, if the system can.
void run_thread_on(std::span<const int> processors);

// How many cores these logical processors are on. With SMT (hyper-threading), two share each.
// Here and below, `root` is "/" outside tests.
int physical_cores(std::span<const int> processors, const std::filesystem::path& root = "/");
// The cores that this process's container or job allows, rounded down.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

// Physical memory, or what the container or job allows if that is less.
int64_t memory_limit_bytes(const std::filesystem::path& root = "/");
int64_t peak_resident_bytes();
void prefer_huge_pages(void* memory, size_t bytes);

// A path that starts this program again, and the folder that the program is really in.
std::filesystem::path own_program();
std::filesystem::path program_folder();
// Its NAME=value entries, up to a null one.
char** environment();
// From now on, this process gets SIGTERM when its parent ends.
void end_with_parent();

// When a file's bytes last changed, and when anything about it did.
struct FileTimes {
  timespec written, changed;
};
FileTimes times_of(const struct stat& status);

}  // namespace tapeformer::platform
