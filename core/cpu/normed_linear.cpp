// RMSNorm and a linear map to a few columns, in one pass. Its input is far larger than its output,
// so the time goes to reading memory, and the normalised rows are never written.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/normed_linear.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// Rows that share each load of the weights, as many as the registers allow. Sums stay in
// registers only if every loop over them is unrolled.
constexpr int64_t kRows = TAPEFORMER_AVX512 ? 8 : 4;

// Up to kRows rows. Where there are fewer, the last one stands in for the rest.
struct NormedRows {
  NormedRows(const Tensor& tensor, int64_t first, int64_t end)
      : first(first), count(std::min(kRows, end - first)), width(tensor.columns()) {
    for (int64_t r = 0; r < kRows; ++r)
      x[r] = address_of(tensor) + (first + std::min(r, count - 1)) * width;
  }

  int64_t first, count, width;
  const float* x[kRows];
};

// The dot products of each row with kOutputs rows of the weights, from `output` on, times its
// scale.
template <int64_t kOutputs>
HWY_INLINE void project(const kernel::NormedLinear& call, const NormedRows& rows, int64_t output) {
  const float* weights = address_of(call.weight) + output * rows.width;
  Vec sums[kOutputs][kRows];

#pragma GCC unroll 24
  for (int64_t i = 0; i < kOutputs * kRows; ++i) sums[i / kRows][i % kRows] = splat(0);
  for_chunks(rows.width, [&](auto at) HWY_ATTR {
    Vec w[kOutputs];
    for (int64_t o = 0; o < kOutputs; ++o) w[o] = at.load(weights + o * rows.width);
    prefetch(rows.x[output / kOutputs % kRows] + kRows * rows.width + at.index);
#pragma GCC unroll 8
    for (int64_t r = 0; r < kRows; ++r) {
      const Vec x = at.load(rows.x[r]);
      for (int64_t o = 0; o < kOutputs; ++o) sums[o][r] = hn::MulAdd(x, w[o], sums[o][r]);
    }
  });
  float dots[kOutputs][kRows];
#pragma GCC unroll 24
  for (int64_t i = 0; i < kOutputs * kRows; ++i)
    dots[i / kRows][i % kRows] = sum_of(sums[i / kRows][i % kRows]);
  for (int64_t r = 0; r < rows.count; ++r) {
    float* y = address_of(call.y) + (rows.first + r) * call.y.columns() + output;
    for (int64_t o = 0; o < kOutputs; ++o)
      y[o] = address_of(call.scales)[rows.first + r] * dots[o][r];
  }
}

void forward(const kernel::NormedLinear& call) {
  const int64_t outputs = call.y.columns();
  parallel_for(call.x.rows(), call.x.columns(), [&](Range range) HWY_ATTR {
    for (int64_t first = range.begin; first < range.end; first += kRows) {
      const NormedRows rows(call.x, first, range.end);
      for (int64_t r = 0; r < rows.count; ++r) {
        Vec squares = splat(0);
        for_chunks(rows.width, [&](auto at) HWY_ATTR {
          squares = hn::MulAdd(at.load(rows.x[r]), at.load(rows.x[r]), squares);
        });
        address_of(call.scales)[first + r] =
            1 / std::sqrt(sum_of(squares) / static_cast<float>(rows.width) + call.epsilon);
      }
      int64_t output = 0;
      for (; output + 3 <= outputs; output += 3) project<3>(call, rows, output);
      for (; output < outputs; ++output) project<1>(call, rows, output);
    }
  });
}

// With s a row's scale and g = s dy:  dx = g W - x s^2 (dy . y) / width,  and dW = g' x.
void backward(const kernel::NormedLinear& call, const Tensor& dy, const Destination& dx,
              const Destination& dweight) {
  const int64_t outputs = call.y.columns();
  ColumnSums weight_sums(call.weight.elements());
  parallel_for(call.x.rows(), call.x.columns(), [&](Range range) HWY_ATTR {
    const float* weights = address_of(call.weight);
    float* dweights = weight_sums.start(range.thread);
    std::vector<float> scaled(outputs * kRows);  // g, transposed
    for (int64_t first = range.begin; first < range.end; first += kRows) {
      const NormedRows rows(call.x, first, range.end);
      float along[kRows] = {};
      std::ranges::fill(scaled, 0);
      for (int64_t r = 0; r < rows.count; ++r) {
        const float scale = address_of(call.scales)[first + r];
        for (int64_t o = 0, i = (first + r) * outputs; o < outputs; ++o, ++i) {
          scaled[o * kRows + r] = scale * address_of(dy)[i];
          along[r] -= scaled[o * kRows + r] * address_of(call.y)[i];
        }
        along[r] *= scale / static_cast<float>(rows.width);
      }
      const Cursor out = Cursor(dx) + first * rows.width;
      for_chunks(rows.width, [&](auto at) HWY_ATTR {
        Vec x[kRows], sums[kRows];
        for (int64_t r = 0; r < kRows; ++r) {
          x[r] = at.load(rows.x[r]);
          sums[r] = splat(along[r]) * x[r];
          prefetch(rows.x[0] + kRows * (rows.width + at.index) + r * kLanes);
        }
        for (int64_t o = 0; o < outputs; ++o) {
          const Vec w = at.load(weights + o * rows.width);
          Vec dw = at.load(dweights + o * rows.width);
          for (int64_t r = 0; r < kRows; ++r) {
            const Vec g = splat(scaled[o * kRows + r]);
            sums[r] = hn::MulAdd(g, w, sums[r]);
            dw = hn::MulAdd(g, x[r], dw);
          }
          at.store(dw, dweights + o * rows.width);
        }
#pragma GCC unroll 8
        for (int64_t r = 0; r < kRows; ++r) {
          if (out && r < rows.count) at.store(sums[r], out + r * rows.width);
          prefetch((out + (kRows * (rows.width + at.index) + r * kLanes)).data);
        }
      });
    }
  });
  weight_sums.finish(dweight);
}

void install_normed_linear(Kernels& table) {
  table.normed_linear = forward;
  table.normed_linear_backward = backward;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_normed_linear)
