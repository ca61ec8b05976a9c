#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace tapeformer {

// The cores that this process's control groups allow, rounded down. `root` is "/" outside tests.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

// The cores that the affinity mask, OMP_NUM_THREADS and that quota allow. It starts no thread.
int available_cores();

// Physical memory, or what the control groups allow if that is less.
int64_t memory_limit_bytes(const std::filesystem::path& root = "/");

int64_t peak_resident_bytes();

}  // namespace tapeformer
