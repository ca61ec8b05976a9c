// Sums down the columns of a matrix, as for the gradient of a bias.

#if defined(TAPEFORMER_COLUMN_SUMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPEFORMER_COLUMN_SUMS_INL_H
#undef TAPEFORMER_COLUMN_SUMS_INL_H
#else
#define TAPEFORMER_COLUMN_SUMS_INL_H
#endif

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {

// total[columns] += scale times each of these rows of x.
HWY_NOINLINE inline void add_rows(const Cursor x, int64_t columns, Range rows, float scale,
                                  float* total) {
  constexpr int64_t kRows = 8;  // added up in registers
  for (int64_t top = rows.begin; top < rows.end; top += kRows) {
    for_bundles(columns, [&](auto at) TAPEFORMER_INLINED {
      auto sum = at.load(total);
      for (int64_t row = top; row < std::min(rows.end, top + kRows); ++row)
        sum = mul_add(splat(scale), at.load(x + row * columns), sum);
      at.store(sum, total);
    });
  }
}

}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
