// LayerNorm and RMSNorm, fused with the residual add before them.

#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/norm.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// Up to a vector's lanes of the runs of columns that are normalised. They take each pass together,
// so that one vector holds all their statistics, and no run waits for its own sums.
struct Runs {
  int64_t index = 0, count = 0;  // the first one's place among all
  int64_t firsts[kLanes];        // each one's first element
  Square sums, other_sums;
};

template <typename Body>
HWY_INLINE void for_runs(const kernel::Norm& norm, Range rows, const Body& body) {
  constexpr int64_t kCachedColumns = 2048;
  const int64_t stride = norm.x.columns();
  const int64_t width = norm.gain.elements();
  const int64_t most = std::clamp<int64_t>(kCachedColumns / std::max<int64_t>(1, width), 1, kLanes);
  Runs runs{rows.begin * norm.groups};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t group = 0; group < norm.groups; ++group) {
      runs.firsts[runs.count++] = row * stride + norm.first_column + group * width;
      if (runs.count < most && (row + 1 < rows.end || group + 1 < norm.groups)) continue;
      body(runs);
      runs.index += std::exchange(runs.count, 0);
    }
  }
}

void forward(const kernel::Norm& norm, const kernel::NormForward& call) {
  parallel_for(norm.x.rows(), 2 * norm.x.columns(), [&](Range rows) HWY_ATTR {
    const int64_t width = norm.gain.elements();
    const Vec per_column = splat(1 / static_cast<float>(width));
    const bool centred = norm.options.kind == NormKind::kLayerNorm;
    const Vec stream_scale = splat(norm.options.stream_scale);
    const float* gain = address_of(norm.gain);
    const float* bias = address_of(norm.bias);
    float* statistics = address_of(norm.statistics);
    const Cursor streams = call.branch ? call.stream : norm.x;
    const Cursor branches = call.branch;
    const Cursor xs = norm.x;
    const Cursor ys = call.y;
    const int64_t ahead = kLanes * norm.x.columns();
    for_runs(norm, rows, [&](Runs& runs) TAPEFORMER_INLINED {
      for (int64_t i = 0; i < runs.count && (branches || centred); ++i) {
        const Cursor stream = streams + runs.firsts[i];
        const Cursor branch = branches + runs.firsts[i];
        const Cursor x = xs + runs.firsts[i];
        Vec total = splat(0);
        for_bundles(width, [&](auto at) TAPEFORMER_INLINED {
          auto value = at.load(stream);
          if (branch) {
            value = mul_add(stream_scale, value, at.load(branch));
            at.store(value, x);
          }
          in_order([&](Vec v) TAPEFORMER_INLINED { total = total + v; }, value);
        });
        runs.sums.rows[i] = total;
      }
      float means[kLanes];
      hn::StoreU(centred ? runs.sums.sums() * per_column : splat(0), Floats(), means);
      for (int64_t i = 0; i < runs.count; ++i) {
        const Cursor x = xs + runs.firsts[i];
        Vec squares = splat(0);
        (ys + runs.firsts[i]).prefetch(width);
        (x + ahead).prefetch(width);
        for_bundles(width, [&](auto at) TAPEFORMER_INLINED {
          in_order([&](Vec v) TAPEFORMER_INLINED { squares = mul_add(v, v, squares); },
                   at.valid(at.load(x) - splat(means[i])));
        });
        runs.sums.rows[i] = squares;
      }
      float scales[kLanes];
      const Vec variances = mul_add(runs.sums.sums(), per_column, splat(norm.options.epsilon));
      hn::StoreU(splat(1) / hn::Sqrt(variances), Floats(), scales);
      for (int64_t i = 0; i < runs.count; ++i) {
        const Cursor x = xs + runs.firsts[i];
        const Cursor y = ys + runs.firsts[i];
        const Vec mean = splat(statistics[2 * (runs.index + i)] = means[i]);
        const Vec scale = splat(statistics[2 * (runs.index + i) + 1] = scales[i]);
        for_bundles(width, [&](auto at) TAPEFORMER_INLINED {
          const auto unit = (at.load(x) - mean) * scale;
          at.store(mul_add(unit, at.load(gain), at.load_or_zeros(bias)), y);
        });
      }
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
    const Vec per_column = splat(1 / static_cast<float>(width));
    const bool centred = norm.options.kind == NormKind::kLayerNorm;
    const Vec stream_scale = splat(norm.options.stream_scale);
    const float* gain = address_of(norm.gain);
    const float* statistics = address_of(norm.statistics);
    float* dgain = gain_sums.start(rows.thread);
    float* dbias = gradients.bias ? bias_sums.start(rows.thread) : nullptr;
    const Cursor xs = norm.x;
    const Cursor dys = gradients.y;
    const Cursor others = gradients.x;
    const Cursor dstreams = gradients.stream;
    const Cursor dbranches = gradients.branch;
    const int64_t ahead = kLanes * norm.x.columns();
    for_runs(norm, rows, [&](Runs& runs) TAPEFORMER_INLINED {
      const float* own = statistics + 2 * runs.index;
      for (int64_t i = 0; i < runs.count; ++i) {
        const Cursor x = xs + runs.firsts[i];
        const Cursor dy = dys + runs.firsts[i];
        const Vec mean = splat(own[2 * i]);
        const Vec scale = splat(own[2 * i + 1]);
        (x + ahead).prefetch(width);
        Vec level = splat(0);
        Vec along = splat(0);
        const auto sum_up = [&](Vec incoming, Vec by_unit, Vec weight) TAPEFORMER_INLINED {
          level = mul_add(incoming, weight, level);
          along = mul_add(by_unit, weight, along);
        };
        for_bundles(width, [&](auto at) TAPEFORMER_INLINED {
          const auto incoming = at.load(dy);
          const auto by_unit = incoming * (at.load(x) - mean) * scale;
          in_order(sum_up, incoming, by_unit, at.load(gain));
          at.add(by_unit, dgain);
          if (dbias != nullptr) at.add(incoming, dbias);
        });
        runs.sums.rows[i] = level;
        runs.other_sums.rows[i] = along;
      }
      float levels[kLanes];
      float alongs[kLanes];
      hn::StoreU(centred ? runs.sums.sums() * per_column : splat(0), Floats(), levels);
      hn::StoreU(runs.other_sums.sums() * per_column, Floats(), alongs);
      for (int64_t i = 0; i < runs.count; ++i) {
        const int64_t first = runs.firsts[i];
        const Vec mean = splat(own[2 * i]);
        const Vec scale = splat(own[2 * i + 1]);
        const Vec level = splat(levels[i]);
        const Vec along = splat(alongs[i]) * scale;
        for_bundles(width, [&](auto at) TAPEFORMER_INLINED {
          const auto inner = at.load(dys + first) * at.load(gain) -
                             mul_add(at.load(xs + first) - mean, along, level);
          const auto dx = mul_add(scale, inner, at.load_or_zeros(others + first));
          if (dstreams) at.store(stream_scale * dx, dstreams + first);
          if (dbranches) at.store(dx, dbranches + first);
        });
      }
    });
  });
  gain_sums.finish(gradients.gain);
  bias_sums.finish(gradients.bias);
}

void install_norm(Kernels& table) {
  table.norm = forward;
  table.norm_backward = backward;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_norm)
