// Finds the formula that a size follows, from its value in each trace.

#include <algorithm>

#include "train/formats/recording/merger.h"

namespace tapeformer {

Merger::Samples Merger::sampled(const std::function<int64_t(size_t trace)>& number) const {
  Samples samples(traces_.size());
  for (size_t trace = 0; trace < samples.size(); ++trace) samples[trace] = number(trace);
  return samples;
}

Merger::Samples Merger::input_size(StepId op, size_t input, int axis) const {
  const StepId maker = maker_of(op, input);
  return sampled([&](size_t t) {
    return maker != kNoStep ? traced(maker, t).shape[axis]
                            : traced(op, t).inputs[input].tensor.shape()[axis];
  });
}

SymbolicSize Merger::formula_for(const Samples& samples) const {
  const Extent& base = traces_.front().extent;
  SymbolicSize size;
  for (size_t t = 1; t < traces_.size(); ++t) {
    for (int dimension = 0; dimension < kDimensions; ++dimension) {
      Extent one_more = base;
      ++one_more[dimension];
      if (traces_[t].extent == one_more) size.factors[dimension] = samples[t] - samples[0];
    }
  }
  const auto predicted = [&](size_t t) {
    int64_t value = size.constant;
    for (int dimension = 0; dimension < kDimensions; ++dimension)
      value += size.factors[dimension] * traces_[t].extent[dimension];
    return value;
  };
  size.constant = samples[0] - predicted(0);
  return samples == sampled(predicted) ? size : SymbolicSize{.is_known = false};
}

SymbolicSize Merger::formula_near(const Samples& samples, StepId op, const RecordedStep& step,
                                  size_t input) const {
  SymbolicSize size = formula_for(samples);
  const StepId owner = step.inputs[input];
  for (int axis = 0; !size.is_known && axis < recording_[owner].rank(); ++axis) {
    const Samples own = input_size(op, input, axis);
    size = formula_for(sampled([&](size_t t) { return samples[t] - own[t]; }));
    if (size.is_known) std::tie(size.owner, size.axis) = std::pair(owner, axis);
  }
  return size;
}

SymbolicSize Merger::known(const SymbolicSize& size) const {
  if (!size.is_known) refuse_changing_graph();
  return size;
}

// One end of a slice of an axis of size `whole`. A negative bound counts from the end, and one past
// either end is cut back to it.
SymbolicSize Merger::slice_bound(const Samples& bound, const Samples& whole) const {
  const Samples from_end = sampled([&](size_t t) { return bound[t] - whole[t]; });
  const int64_t farthest = std::ranges::max(bound), farthest_back = std::ranges::min(from_end);
  const SymbolicSize formula = formula_for(bound);
  if (formula.is_fixed()) return formula;
  if (formula_for(from_end).is_fixed()) return {farthest_back == 0 ? kToTheEnd : farthest_back};
  if (formula.is_known) return formula;
  // Such as x[:, :8] and x[:, -8:], where a short input has fewer than 8 tokens.
  if (bound == sampled([&](size_t t) { return std::min(farthest, whole[t]); })) return {farthest};
  if (bound != sampled([&](size_t t) { return std::max<int64_t>(0, whole[t] + farthest_back); }))
    refuse_changing_graph();
  return {farthest_back};
}

}  // namespace tapeformer
