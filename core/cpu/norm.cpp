// LayerNorm and RMSNorm, fused with the residual add before them.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/norm.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// Calls body(index, first element) for each run of columns that is normalised in these rows.
template <typename Body>
HWY_INLINE void for_groups(const kernel::Norm& norm, Range rows, const Body& body) {
  const int64_t stride = norm.x.columns();
  const int64_t width = norm.gain.elements();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t group = 0; group < norm.groups; ++group) {
      body(row * norm.groups + group, row * stride + norm.first_column + group * width);
    }
  }
}

void forward(const kernel::Norm& norm, const kernel::NormForward& call) {
  parallel_for(norm.x.rows(), 2 * norm.x.columns(), [&](Range rows) HWY_ATTR {
    const int64_t width = norm.gain.elements();
    const float per_column = 1 / static_cast<float>(width);
    const bool centred = norm.options.kind == NormKind::kLayerNorm;
    const Vec stream_scale = splat(norm.options.stream_scale);
    const float* gain = address_of(norm.gain);
    const float* bias = address_of(norm.bias);
    float* statistics = address_of(norm.statistics);
    const Cursor streams = call.branch ? call.stream : norm.x;
    const Cursor branches = call.branch;
    const Cursor xs = norm.x;
    const Cursor ys = call.y;
    for_groups(norm, rows, [&](int64_t index, int64_t first) HWY_ATTR {
      const Cursor stream = streams + first;
      const Cursor branch = branches + first;
      const Cursor x = xs + first;
      const Cursor y = ys + first;
      Vec total = splat(0);
      if (branch || centred) {
        for_chunks(width, [&](auto at) HWY_ATTR {
          Vec value = at.load(stream);
          if (branch) {
            value = hn::MulAdd(stream_scale, value, at.load(branch));
            at.store(value, x);
          }
          total = total + value;
        });
      }
      const float mean = centred ? sum_of(total) * per_column : 0;
      Vec squares = splat(0);
      for_chunks(width, [&](auto at) HWY_ATTR {
        const Vec deviation = at.valid(at.load(x) - splat(mean));
        squares = hn::MulAdd(deviation, deviation, squares);
      });
      const float scale = 1 / std::sqrt(sum_of(squares) * per_column + norm.options.epsilon);
      statistics[2 * index] = mean;
      statistics[2 * index + 1] = scale;
      for_chunks(width, [&](auto at) HWY_ATTR {
        const Vec unit = (at.load(x) - splat(mean)) * splat(scale);
        at.store(hn::MulAdd(unit, at.load(gain), bias != nullptr ? at.load(bias) : splat(0)), y);
      });
    });
  });
}

// With u the normalised row and g = gain * dy:  dx = scale (g - mean(g) - u mean(g u)).
// RMSNorm lacks the mean(g) term.
void backward(const kernel::Norm& norm, const kernel::NormGradients& gradients) {
  ColumnSums gain_sums(norm.gain.elements());
  ColumnSums bias_sums(norm.gain.elements());
  parallel_for(norm.x.rows(), 2 * norm.x.columns(), [&](Range rows) HWY_ATTR {
    const int64_t width = norm.gain.elements();
    const float per_column = 1 / static_cast<float>(width);
    const bool centred = norm.options.kind == NormKind::kLayerNorm;
    const Vec stream_scale = splat(norm.options.stream_scale);
    const float* gain = address_of(norm.gain);
    const float* statistics = address_of(norm.statistics);
    float* dgain = gain_sums.start(rows.thread);
    float* dbias = bias_sums.start(rows.thread);
    const Cursor xs = norm.x;
    const Cursor dys = gradients.y;
    const Cursor others = gradients.x;
    const Cursor dstreams = gradients.stream;
    const Cursor dbranches = gradients.branch;
    for_groups(norm, rows, [&](int64_t index, int64_t first) HWY_ATTR {
      const Cursor x = xs + first;
      const Cursor dy = dys + first;
      const Vec mean = splat(statistics[2 * index]);
      const Vec scale = splat(statistics[2 * index + 1]);
      Vec level = splat(0);
      Vec along = splat(0);
      for_chunks(width, [&](auto at) HWY_ATTR {
        const Vec incoming = at.load(dy);
        const Vec by_unit = incoming * (at.load(x) - mean) * scale;
        level = hn::MulAdd(incoming, at.load(gain), level);
        along = hn::MulAdd(by_unit, at.load(gain), along);
        at.add(by_unit, dgain);
        at.add(incoming, dbias);
      });
      level = splat(centred ? sum_of(level) * per_column : 0);
      along = splat(sum_of(along) * per_column) * scale;
      const Cursor other = others + first;
      const Cursor dstream = dstreams + first;
      const Cursor dbranch = dbranches + first;
      for_chunks(width, [&](auto at) HWY_ATTR {
        const Vec inner = at.load(dy) * at.load(gain) - hn::MulAdd(at.load(x) - mean, along, level);
        const Vec dx = hn::MulAdd(scale, inner, other ? at.load(other) : splat(0));
        if (dstream) at.store(stream_scale * dx, dstream);
        if (dbranch) at.store(dx, dbranch);
      });
    });
  });
  gain_sums.finish(gradients.gain);
  bias_sums.finish(gradients.bias);
}

void install(Kernels& table) {
  table.norm = forward;
  table.norm_backward = backward;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_norm)
