// Sums along an axis, and the L2 norm.

#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/reduce.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/column_sums-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// The sum of term(x) along a row. Each block's sum moves to a double, so long rows lose no digits.
template <typename Term>
HWY_INLINE double row_sum(const Cursor& row, int64_t length, const Term& term) {
  constexpr int64_t kBlock = 512;
  double total = 0;
  for (int64_t first = 0; first < length; first += kBlock) {
    const Cursor block = row + first;
    Vec partial = splat(0);
    for_chunks(std::min(kBlock, length - first),
               [&](auto at) HWY_ATTR { partial = partial + term(at.load(block)); });
    total += sum_of(partial);
  }
  return total;
}

void sum_rows(const kernel::Sum& call) {
  parallel_for(call.outer, call.count, [&](Range range) HWY_ATTR {
    for (int64_t row = range.begin; row < range.end; ++row) {
      const double total =
          row_sum(Cursor(call.x) + row * call.count, call.count, [](Vec x) HWY_ATTR { return x; });
      Chunk<false>{row, 1}.store(splat(static_cast<float>(call.scale * total)), Cursor(call.out));
    }
  });
}

void sum_columns(const kernel::Sum& call, int64_t outer) {
  const int64_t columns = call.inner;
  ColumnSums sums(columns);
  parallel_for(call.count, columns, [&](Range range) HWY_ATTR {
    add_rows(Cursor(call.x) + outer * call.count * columns, columns, range, call.scale,
             sums.start(range.thread));
  });
  sums.finish({call.out.tensor.view(outer * columns, {columns}), call.out.add});
}

void sum(const kernel::Sum& call) {
  if (call.inner == 1) return sum_rows(call);
  for (int64_t outer = 0; outer < call.outer; ++outer) sum_columns(call, outer);
}

void l2_norm(const Tensor& x, const Tensor& norm) {
  std::vector<double> squares(thread_count());
  parallel_for(x.elements(), 1, [&](Range range) HWY_ATTR {
    squares[range.thread] = row_sum(Cursor(x) + range.begin, range.end - range.begin,
                                    [](Vec value) HWY_ATTR { return value * value; });
  });
  *address_of(norm) =
      static_cast<float>(std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0)));
}

void install_reduce(Kernels& table) {
  table.sum = sum;
  table.l2_norm = l2_norm;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_reduce)
