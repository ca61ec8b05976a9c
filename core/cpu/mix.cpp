// Mixing several streams with weights that differ by token.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/mix.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// One run of columns in every row of a tensor.
struct Run {
  Cursor first;
  int64_t stride;
  Cursor at(int64_t row) const { return first + row * stride; }
};

// Those of the sources, or of tensors shaped like them.
template <typename Tensors>
std::vector<Run> runs_of(const kernel::Mix& call, const Tensors& tensors) {
  std::vector<Run> runs;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const int64_t columns = call.sources[i].columns();
    for (int64_t column = 0; column < columns; column += call.width)
      runs.push_back({Cursor(tensors[i]) + column, columns});
  }
  return runs;
}

// Calls body(first, count) on groups of outputs that stay in registers. `count` is a constant.
template <typename Body>
HWY_INLINE void for_output_groups(int64_t outputs, const Body& body) {
  int64_t first = 0;
  for (; first + 4 <= outputs; first += 4) body(first, std::integral_constant<int, 4>());
  for (; first < outputs; ++first) body(first, std::integral_constant<int, 1>());
}

// Both directions wait on memory, in more runs than the processor follows by itself. So each load
// and store asks for the same place in the next row.
void mix(const kernel::Mix& call, const Tensor& y) {
  const std::vector<Run> runs = runs_of(call, call.sources);
  const int64_t width = call.width, outputs = y.columns() / width;
  parallel_for(y.rows(), call.weights.columns() * width, [&](Range rows) HWY_ATTR {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for_output_groups(outputs, [&](int64_t first, auto count) HWY_ATTR {
        constexpr int kCount = decltype(count)::value;
        const float* weights = address_of(call.weights) + row * call.weights.columns() + first;
        float* out = address_of(y) + (row * outputs + first) * width;
        for_chunks(width, [&](auto at) HWY_ATTR {
          Vec sums[kCount];
          for (Vec& sum : sums) sum = splat(0);
          const float* weight = weights;
          for (const Run& run : runs) {
            const Vec x = at.load(run.at(row));
            prefetch((run.at(row + 1) + at.index).data);
            for (int j = 0; j < kCount; ++j) sums[j] = hn::MulAdd(splat(weight[j]), x, sums[j]);
            weight += outputs;
          }
          for (int j = 0; j < kCount; ++j) {
            at.store(sums[j], out + j * width);
            prefetch(out + (outputs + j) * width + at.index);
          }
        });
      });
    }
  });
}

void mix_backward(const kernel::Mix& call, const Tensor& dy,
                  const std::vector<Destination>& dsources, const Tensor& dweights) {
  const std::vector<Run> runs = runs_of(call, call.sources);
  const std::vector<Run> druns = runs_of(call, dsources);
  const int64_t width = call.width, outputs = dy.columns() / width;
  parallel_for(dy.rows(), call.weights.columns() * width, [&](Range rows) HWY_ATTR {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t i = 0; i < std::ssize(runs); ++i) {
        const Cursor source = runs[i].at(row), next_source = runs[i].at(row + 1);
        const Cursor next_dsource = druns[i].at(row + 1);
        const float* next_incoming = address_of(dy) + ((row + 1) * outputs + i % outputs) * width;
        for_output_groups(outputs, [&](int64_t first, auto count) HWY_ATTR {
          constexpr int kCount = decltype(count)::value;
          const int64_t cell = row * call.weights.columns() + i * outputs + first;
          const float* incoming = address_of(dy) + (row * outputs + first) * width;
          Cursor dsource = druns[i].at(row);
          dsource.add |= first > 0;
          Vec weights[kCount], dots[kCount];
          for (int j = 0; j < kCount; ++j) {
            weights[j] = splat(address_of(call.weights)[cell + j]);
            dots[j] = splat(0);
          }
          for_chunks(width, [&](auto at) HWY_ATTR {
            const Vec x = at.load(source);
            Vec sum = splat(0);
            for (int j = 0; j < kCount; ++j) {
              const Vec gradient = at.load(incoming + j * width);
              dots[j] = hn::MulAdd(x, gradient, dots[j]);
              sum = hn::MulAdd(weights[j], gradient, sum);
            }
            if (dsource) at.store(sum, dsource);
            prefetch((next_source + at.index).data);
            prefetch((next_dsource + at.index).data);
            prefetch(next_incoming + at.index);
          });
          for (int j = 0; j < kCount; ++j) address_of(dweights)[cell + j] = sum_of(dots[j]);
        });
      }
    }
  });
}

void install_mix(Kernels& table) {
  table.mix = mix;
  table.mix_backward = mix_backward;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_mix)
