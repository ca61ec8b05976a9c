// Softmax along rows, alone and fused with cross-entropy.

#include "core/check.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/softmax.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// A row's softmax is exp(x - largest) / total.
struct RowScale {
  float largest, total;
};

HWY_INLINE Vec combined(Vec v, const auto& /*combine*/) { return v; }
HWY_INLINE Vec combined(const Bundle& v, const auto& combine) {
  return combine(combine(v.parts[0], v.parts[1]), combine(v.parts[2], v.parts[3]));
}

HWY_INLINE float largest_of(const Cursor& row, int64_t length) {
  const auto larger = [](Vec a, Vec b) TAPEFORMER_INLINED { return hn::Max(a, b); };
  Vec largest = splat(-kInfinity);
  for_bundles(length, [&](auto at) TAPEFORMER_INLINED {
    largest = larger(largest, combined(at.valid(at.load(row), -kInfinity), larger));
  });
  return max_of(largest);
}

// Meanwhile it fetches the next row.
HWY_INLINE RowScale scale_of(const Cursor& row, int64_t length) {
  const float shift = largest_of(row, length);
  Vec total = splat(0);
  for_bundles(length, [&](auto at) TAPEFORMER_INLINED {
    total = total + combined(at.valid(bounded_exponential(at.load(row) - splat(shift))),
                             [](Vec a, Vec b) TAPEFORMER_INLINED { return a + b; });
    (row + (length + at.index)).prefetch(kBundle * kLanes);
  });
  return {shift, sum_of(total)};
}

void softmax(const Tensor& x, const Tensor& y) {
  const int64_t length = x.columns();
  parallel_for(x.rows(), 4 * length, [&](Range range) HWY_ATTR {
    for (int64_t row = range.begin; row < range.end; ++row) {
      const Cursor in = Cursor(x) + row * length;
      const Cursor out = Cursor(y) + row * length;
      const RowScale scale = scale_of(in, length);
      for_chunks(length, [&](auto at) HWY_ATTR {
        at.store(exponential(at.load(in) - splat(scale.largest)) * splat(1 / scale.total), out);
      });
    }
  });
}

// dx = y (dy - <y, dy>)
void softmax_backward(const Tensor& y, const Tensor& dy, const Destination& dx) {
  const int64_t length = y.columns();
  parallel_for(y.rows(), length, [&](Range range) HWY_ATTR {
    for (int64_t row = range.begin; row < range.end; ++row) {
      const Cursor p = Cursor(y) + row * length;
      const Cursor dp = Cursor(dy) + row * length;
      const Cursor out = Cursor(dx) + row * length;
      Vec dot = splat(0);
      for_chunks(length, [&](auto at) HWY_ATTR { dot = hn::MulAdd(at.load(p), at.load(dp), dot); });
      dot = splat(sum_of(dot));
      for_chunks(length,
                 [&](auto at) HWY_ATTR { at.store(at.load(p) * (at.load(dp) - dot), out); });
    }
  });
}

void log_softmax(const Tensor& x, const Tensor& y) {
  const int64_t length = x.columns();
  parallel_for(x.rows(), 4 * length, [&](Range range) HWY_ATTR {
    const Vec lowest = splat(std::numeric_limits<float>::lowest());
    for (int64_t row = range.begin; row < range.end; ++row) {
      const Cursor in = Cursor(x) + row * length;
      const Cursor out = Cursor(y) + row * length;
      const RowScale scale = scale_of(in, length);
      const Vec log_total = splat(std::log(scale.total));
      for_chunks(length, [&](auto at) HWY_ATTR {
        const Vec value = at.load(in);
        const Vec result = value - splat(scale.largest) - log_total;
        // The difference of two finite values can overflow.
        at.store(hn::IfThenElse(result < lowest, hn::Min(value, lowest), result), out);
      });
    }
  });
}

// dx = dy - e^y sum(dy)
void log_softmax_backward(const Tensor& y, const Tensor& dy, const Destination& dx) {
  const int64_t length = y.columns();
  parallel_for(y.rows(), 4 * length, [&](Range range) HWY_ATTR {
    for (int64_t row = range.begin; row < range.end; ++row) {
      const Cursor logs = Cursor(y) + row * length;
      const Cursor dlogs = Cursor(dy) + row * length;
      const Cursor out = Cursor(dx) + row * length;
      Vec total = splat(0);
      for_chunks(length, [&](auto at) HWY_ATTR { total = total + at.load(dlogs); });
      total = splat(sum_of(total));
      for_chunks(length, [&](auto at) HWY_ATTR {
        at.store(at.load(dlogs) - exponential(at.load(logs)) * total, out);
      });
    }
  });
}

void argmax(const Tensor& x, const Tensor& columns) {
  const int64_t length = x.columns();
  parallel_for(x.rows(), 2 * length, [&](Range range) HWY_ATTR {
    for (int64_t row = range.begin; row < range.end; ++row) {
      const float* values = address_of(x) + row * length;
      const float largest = largest_of(Cursor(x) + row * length, length);
      address_of<int32_t>(columns)[row] =
          static_cast<int32_t>(std::find(values, values + length - 1, largest) - values);
    }
  });
}

// loss = log Z - (1 - smoothing) x[target] - smoothing mean(x) + z_loss (log Z)^2
void cross_entropy(const kernel::CrossEntropy& call, const Tensor& losses) {
  const int64_t classes = call.logits.columns();
  const float smoothing = call.options.label_smoothing;
  parallel_for(call.logits.rows(), 4 * classes, [&](Range range) HWY_ATTR {
    for (int64_t row = range.begin; row < range.end; ++row) {
      const int32_t target = address_of<int32_t>(call.targets)[row];
      check(target >= kNoTarget && target < classes,
            "cross_entropy: the target {} is not one of the {} classes", target, classes);
      const Cursor logits = Cursor(call.logits) + row * classes;
      const RowScale scale = scale_of(logits, classes);
      const float log_sum = scale.largest + std::log(scale.total);
      address_of(call.log_sums)[row] = log_sum;
      float& loss = address_of(losses)[row];
      loss = 0;
      if (target == kNoTarget) continue;
      float expected = (1 - smoothing) * hn::GetLane(Chunk<false>{target, 1}.load(logits));
      if (smoothing > 0) {
        Vec total = splat(0);
        for_chunks(classes, [&](auto at) HWY_ATTR { total = total + at.load(logits); });
        expected += smoothing * sum_of(total) / static_cast<float>(classes);
      }
      loss = log_sum - expected + call.options.z_loss * log_sum * log_sum;
    }
  });
}

void cross_entropy_backward(const kernel::CrossEntropy& call, const Tensor& dlosses,
                            const Destination& dlogits) {
  const int64_t classes = call.logits.columns();
  const float smoothing = call.options.label_smoothing;
  parallel_for(call.logits.rows(), 4 * classes, [&](Range range) HWY_ATTR {
    for (int64_t row = range.begin; row < range.end; ++row) {
      const int32_t target = address_of<int32_t>(call.targets)[row];
      const float weight = target == kNoTarget ? 0 : address_of(dlosses)[row];
      const float log_sum = address_of(call.log_sums)[row];
      const Vec scale = splat(weight * (1 + 2 * call.options.z_loss * log_sum));
      const Vec uniform = splat(-weight * smoothing / static_cast<float>(classes));
      const Vec at_target = splat(weight * (1 - smoothing));
      const Cursor logits = Cursor(call.logits) + row * classes;
      const Cursor out = Cursor(dlogits) + row * classes;
      const auto gradient_at = [&](auto at) TAPEFORMER_INLINED {
        return mul_add(bounded_exponential(at.load(logits) - splat(log_sum)), scale, uniform);
      };
      // The gradient may take the place of the logits, so the target's is worked out first.
      const Chunk<false> place{std::max(0, target), 1};
      const Vec own = (out.add ? splat(0) : gradient_at(place)) - at_target;
      for_bundles(classes, [&](auto at) TAPEFORMER_INLINED { at.store(gradient_at(at), out); });
      place.store(own, out);
    }
  });
}

void install_softmax(Kernels& table) {
  table.softmax = softmax;
  table.softmax_backward = softmax_backward;
  table.log_softmax = log_softmax;
  table.log_softmax_backward = log_softmax_backward;
  table.argmax = argmax;
  table.cross_entropy = cross_entropy;
  table.cross_entropy_backward = cross_entropy_backward;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_softmax)
