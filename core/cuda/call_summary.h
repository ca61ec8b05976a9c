#pragma once

#include <string>
#include <vector>

#include "core/cuda/calls.h"

namespace tapeformer::cuda {

// A call as a profile lists it, and as the tests of budgets count it.
struct CallSummary {
  std::string kind;            // such as "gemm" or "norm backward"
  std::vector<int64_t> shape;  // [batch, m, n, k] for a product, and else mostly [rows, columns]
  int64_t bytes;               // of its arrays, each counted once
};

CallSummary summary_of(const Call& call);

}  // namespace tapeformer::cuda
