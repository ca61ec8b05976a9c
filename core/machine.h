#pragma once

#include <string>

namespace tapeformer {

// The physical cores that the affinity mask allows, or OMP_NUM_THREADS, within the quota of the
// container or job. It starts no thread.
int available_cores();
// For a process that shares those cores with others.
void limit_available_cores(int cores);

// This process's place among those of its job on this host, by which it takes a GPU.
int& local_rank();

// Whether there is a kernel for products in int16, which takes AVX2 or AVX-512.
bool has_int16_products();

// The name and version of the one that this process has loaded.
std::string matmul_library();

}  // namespace tapeformer
