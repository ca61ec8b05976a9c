#pragma once

#include <functional>
#include <optional>

#include "train/formats/recording/tracer.h"

namespace tapeformer {

// Makes one recording of several traces.
//
// An op sees plain numbers, such as the 5 in reshape(x, {3, 5, 8}). Each of the first traces
// differs from the very first in one dimension, which shows how a number grows with that dimension.
// The formula must then hold in the other traces too, which are far larger.
class Merger {
 public:
  explicit Merger(const std::vector<TracedPass>& traces) : traces_(traces) {}

  // Throws an InputError if the traces differ in more than their sizes.
  RecordedPass merge();

 private:
  using Samples = std::vector<int64_t>;  // a number, as it was in each trace
  using Tensors = std::vector<Tensor>;   // a constant, likewise

  // ---- merger.cpp
  const TracedOp& traced(StepId op, size_t trace = 0) const { return traces_[trace].ops[op]; }
  [[noreturn]] void refuse_changing_graph() const;
  void check_same_ops();
  std::vector<bool> used_ops();
  StepId maker_of(StepId op, size_t input) const;
  StepId step_for(StepId op);
  StepId input_step(StepId op, size_t input);
  StepId kept(StepId op);
  StepId model_input(const std::string& name, bool of_source) const;
  StepId add(RecordedStep step);
  void resolve_sizes(StepId op, RecordedStep& step);
  void resolve_range(StepId op, RecordedStep& step);

  // ---- sizes.cpp
  Samples sampled(const std::function<int64_t(size_t trace)>& number) const;
  Samples input_size(StepId op, size_t input, int axis) const;
  SymbolicSize formula_for(const Samples& samples) const;
  // The same, which may also follow an axis of one of the step's inputs.
  SymbolicSize formula_near(const Samples& samples, StepId op, const RecordedStep& step,
                            size_t input) const;
  SymbolicSize known(const SymbolicSize& size) const;
  SymbolicSize slice_bound(const Samples& bound, const Samples& whole) const;

  // ---- constants.cpp
  StepId constant_step(const Tensors& tensors);
  std::optional<StepId> as_positions(const Tensors& tensors);
  std::optional<StepId> as_buckets(const Tensors& tensors);
  std::optional<StepId> as_count(const Tensors& tensors);
  std::optional<StepId> as_mask(const Tensors& tensors);
  std::optional<StepId> as_shifted_counts(StepId op, size_t input, const RecordedStep& step);
  std::vector<SymbolicSize> shape_of(const Tensors& tensors) const;
  StepId places_along(int axis, const std::vector<SymbolicSize>& shape, const SymbolicSize& first);

  const std::vector<TracedPass>& traces_;
  RecordedPass recording_;
  std::map<StepId, StepId> steps_, kept_;  // for each op of the traces
  StepId current_ = 0;                     // the op that is being merged
};

}  // namespace tapeformer
