// Kernels that work one element at a time, and so need no vector code: conversions to and from i32,
// running sums, picking elements by index, and finding the largest.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/check.h"
#include "core/cpu/backend.h"
#include "core/cpu/threads.h"

namespace tapeformer::cpu {
namespace {

// A value that i32 cannot hold becomes 0.
void convert(const Tensor& from, const Tensor& to) {
  parallel_for(from.elements(), 1, [&](Range range) {
    if (to.dtype() == DType::kI32) {
      std::transform(address_of(from) + range.begin, address_of(from) + range.end,
                     address_of<int32_t>(to) + range.begin,
                     [](float x) { return std::abs(x) < 0x1p31F ? static_cast<int32_t>(x) : 0; });
    } else {
      std::transform(address_of<int32_t>(from) + range.begin, address_of<int32_t>(from) + range.end,
                     address_of(to) + range.begin, [](int32_t x) { return static_cast<float>(x); });
    }
  });
}

void cumsum(const kernel::Cumsum& call) {
  const float* x = address_of(call.x);
  float* out = address_of(call.out);
  parallel_for(call.outer, call.count * call.inner, [&](Range range) {
    std::vector<double> totals;
    for (int64_t outer = range.begin; outer < range.end; ++outer) {
      totals.assign(call.inner, 0);
      for (int64_t step = 0; step < call.count; ++step) {
        const int64_t term = call.reverse ? call.count - 1 - step : step;
        const int64_t first = (outer * call.count + term) * call.inner;
        for (int64_t i = 0; i < call.inner; ++i)
          out[first + i] = static_cast<float>(totals[i] += x[first + i]);
      }
    }
  });
}

// Calls visit(place in x, place in y) for each index. Threads share no place in x.
template <typename Visit>
void for_each_index(const kernel::Gather& call, const Visit& visit) {
  const int32_t* indices = address_of<int32_t>(call.indices);
  const int64_t each = call.taken * call.inner;
  parallel_for(call.outer, each, [&](Range range) {
    for (int64_t i = range.begin * each; i < range.end * each; ++i) {
      check(indices[i] >= 0 && indices[i] < call.count,
            "gather: the index {} is outside an axis of {}", indices[i], call.count);
      visit((i / each * call.count + indices[i]) * call.inner + i % call.inner, i);
    }
  });
}

void gather(const kernel::Gather& call, const Tensor& x, const Tensor& y) {
  for_each_index(call, [x = address_of(x), y = address_of(y)](int64_t source, int64_t i) {
    y[i] = x[source];
  });
}

void gather_backward(const kernel::Gather& call, const Tensor& dy, const Tensor& dx) {
  for_each_index(call, [dx = address_of(dx), dy = address_of(dy)](int64_t source, int64_t i) {
    dx[source] += dy[i];
  });
}

void top_k(const Tensor& x, const Tensor& columns) {
  const int64_t width = x.columns(), k = columns.columns();
  parallel_for(x.rows(), 4 * width, [&](Range range) {
    std::vector<int32_t> order(width);
    for (int64_t row = range.begin; row < range.end; ++row) {
      const auto value = [values = address_of(x) + row * width](int32_t column) {
        return std::isnan(values[column]) ? INFINITY : values[column];
      };
      std::iota(order.begin(), order.end(), 0);
      std::partial_sort(order.begin(), order.begin() + k, order.end(), [&](int32_t a, int32_t b) {
        return value(a) != value(b) ? value(a) > value(b) : a < b;
      });
      std::copy_n(order.begin(), k, address_of<int32_t>(columns) + row * k);
    }
  });
}

}  // namespace

void install_indexing(Kernels& table) {
  table.convert = convert;
  table.cumsum = cumsum;
  table.gather = gather;
  table.gather_backward = gather_backward;
  table.top_k = top_k;
}

}  // namespace tapeformer::cpu
