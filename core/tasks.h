#pragma once

#include <cstdint>
#include <functional>

namespace tapeformer {

// Runs work that is not a kernel on the kernels' threads. Each takes the next task when it is free.
// The first exception is rethrown on the calling thread.
void run_tasks(int64_t count, const std::function<void(int64_t task, int thread)>& body);

}  // namespace tapeformer
