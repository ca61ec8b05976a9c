#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

namespace tapeformer {

// The cores that this process's control groups allow, rounded down. `root` is "/" outside tests.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

// How many cores these logical processors are on. With SMT (hyper-threading), two share each.
int physical_cores(std::span<const int> processors, const std::filesystem::path& root = "/");

// The physical cores that the affinity mask allows, or OMP_NUM_THREADS, within that quota. It
// starts no thread.
int available_cores();
// For a process that shares those cores with others.
void limit_available_cores(int cores);

// This process's place among those of its job on this host, by which it takes a GPU.
int& local_rank();

// Physical memory, or what the control groups allow if that is less.
int64_t memory_limit_bytes(const std::filesystem::path& root = "/");

int64_t peak_resident_bytes();

// Whether there is a kernel for products in int16, which takes AVX2 or AVX-512.
bool has_int16_products();

// The name and version of the one that this process has loaded.
std::string matmul_library();

}  // namespace tapeformer
