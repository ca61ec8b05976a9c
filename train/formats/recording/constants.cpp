// Tensors that no op made. One that differs between the traces must follow a pattern, which steps
// can then make at any size.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "autograd/ops.h"
#include "nn/positions.h"
#include "train/formats/recording/merger.h"

namespace tapeformer {
namespace {

std::vector<float> floats_of(const Tensor& tensor) {
  if (tensor.dtype() != DType::kI32) return tensor.to_vector();
  return {tensor.ints().begin(), tensor.ints().end()};
}

bool are_equal(const Tensor& a, const Tensor& b) {
  if (a.shape() != b.shape() || a.dtype() != b.dtype()) return false;
  if (a.dtype() == DType::kI32) return std::ranges::equal(a.ints(), b.ints());
  return std::ranges::equal(a.to_vector(), b.to_vector(), [](float x, float y) {
    return x == y || (std::isnan(x) && std::isnan(y));
  });
}

// An element's index along each axis.
struct ElementPlace {
  const Shape& shape;
  int64_t index;

  int64_t operator[](int axis) const {
    axis = shape.index_of(axis);
    const int64_t stride =
        std::accumulate(shape.begin() + axis + 1, shape.end(), int64_t{1}, std::multiplies());
    return index / stride % shape[axis];
  }
};

// Whether each element of each tensor is expected(trace, place).
template <typename Expected>
bool all_follow(const std::vector<Tensor>& tensors, const Expected& expected) {
  for (size_t t = 0; t < tensors.size(); ++t) {
    const std::vector<float> values = floats_of(tensors[t]);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (values[i] != static_cast<float>(expected(t, ElementPlace{tensors[t].shape(), i})))
        return false;
    }
  }
  return true;
}

RecordedStep fixed_constant(const Tensor& values) {
  RecordedStep step{.op = "constant", .values = values};
  for (const int64_t size : values.shape()) step.shape.push_back({size});
  step.is_integral = values.dtype() == DType::kI32;
  return step;
}

RecordedStep filled(const std::vector<SymbolicSize>& shape, double value, bool is_integral) {
  return {.op = "full",
          .settings = {{"value", value}},
          .sizes = shape,
          .shape = shape,
          .is_integral = is_integral};
}

// An op whose result has the shape and the type of `like`.
RecordedStep step_like(const RecordedStep& like, const std::string& op,
                       std::vector<StepId> inputs) {
  return {
      .op = op, .inputs = std::move(inputs), .shape = like.shape, .is_integral = like.is_integral};
}

// `shape`, with 1 for every axis but these.
std::vector<SymbolicSize> only_along(std::vector<SymbolicSize> shape,
                                     const std::vector<int>& axes) {
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (std::ranges::count(axes, axis) == 0) shape[axis] = {1};
  }
  return shape;
}

}  // namespace

StepId Merger::constant_step(const Tensors& tensors) {
  const Tensor& first = tensors.front();
  if (std::ranges::all_of(tensors, [&](const Tensor& other) { return are_equal(first, other); }))
    return add(fixed_constant(first));
  for (const Tensor& other : tensors) {
    if (other.shape().rank() != first.shape().rank() || other.dtype() != first.dtype())
      refuse_changing_graph();
  }
  for (const auto pattern :
       {&Merger::as_positions, &Merger::as_buckets, &Merger::as_count, &Merger::as_mask}) {
    if (const std::optional<StepId> step = (this->*pattern)(tensors)) return *step;
  }
  refuse_changing_graph();
}

std::vector<SymbolicSize> Merger::shape_of(const Tensors& tensors) const {
  std::vector<SymbolicSize> shape(tensors[0].shape().rank());
  for (int axis = 0; axis < std::ssize(shape); ++axis)
    shape[axis] = known(formula_for(sampled([&](size_t t) { return tensors[t].shape()[axis]; })));
  return shape;
}

// Integers that count along one axis of `shape`, and broadcast along the others.
StepId Merger::places_along(int axis, const std::vector<SymbolicSize>& shape,
                            const SymbolicSize& first) {
  const StepId places = add(
      {.op = "arange", .sizes = {first, shape[axis]}, .shape = {shape[axis]}, .is_integral = true});
  if (shape.size() == 1) return places;
  const std::vector<SymbolicSize> spread = only_along(shape, {axis});
  return add(
      {.op = "reshape", .inputs = {places}, .sizes = spread, .shape = spread, .is_integral = true});
}

std::optional<StepId> Merger::as_positions(const Tensors& tensors) {
  for (const bool of_source : {false, true}) {
    const StepId op = model_input("positions", of_source);
    const auto differs = [&](size_t t) {
      return !are_equal(tensors[t], traced(op, t).step.values);
    };
    if (op != kNoStep && std::ranges::max(sampled(differs)) == 0) return step_for(op);
  }
  return std::nullopt;
}

std::optional<StepId> Merger::as_buckets(const Tensors& tensors) {
  const Samples reach = sampled([&](size_t t) { return tensors[t].elements() / 2; });
  for (const bool bidirectional : {false, true}) {
    const auto differs = [&](size_t t) {
      return !are_equal(tensors[t], relative_buckets(reach[t], bidirectional));
    };
    if (std::ranges::max(sampled(differs)) > 0) continue;
    const Tensor table = relative_buckets(kFarthestBucketDistance, bidirectional);
    return add({.op = "relative_buckets",
                .inputs = {add(fixed_constant(table))},
                .sizes = {known(formula_for(reach))},
                .shape = shape_of(tensors),
                .is_integral = true});
  }
  return std::nullopt;
}

// One value everywhere, or a count up from it along one axis, as numpy.arange gives. That value is
// fixed, or is itself a size.
std::optional<StepId> Merger::as_count(const Tensors& tensors) {
  std::vector<float> firsts;
  for (const Tensor& tensor : tensors) {
    if (tensor.elements() == 0) return std::nullopt;
    firsts.push_back(floats_of(tensor)[0]);
  }
  const bool is_fixed = std::ranges::count(firsts, firsts[0]) == std::ssize(firsts);
  const bool is_whole = std::ranges::all_of(
      firsts, [](float first) { return std::abs(first) <= 0x1p24F && first == std::round(first); });
  if (!is_fixed && !is_whole) return std::nullopt;
  const SymbolicSize first =
      is_whole ? formula_for(sampled([&](size_t t) { return static_cast<int64_t>(firsts[t]); }))
               : SymbolicSize();
  const int rank = tensors[0].shape().rank();
  int axis = -1;  // for none
  const auto expected = [&](size_t t, const ElementPlace& place) {
    return firsts[t] + static_cast<float>(axis < 0 ? 0 : place[axis]);
  };
  while (axis < rank && !all_follow(tensors, expected)) ++axis;
  if (axis == rank || !first.is_known) return std::nullopt;

  const std::vector<SymbolicSize> shape = shape_of(tensors);
  const bool is_integral = tensors[0].dtype() == DType::kI32;
  if (axis < 0 && is_fixed) return add(filled(shape, firsts[0], is_integral));
  StepId count = axis < 0 ? add({.op = "size", .sizes = {first}, .is_integral = true})
                          : places_along(axis, shape, first);
  if (!is_integral)
    count = add({.op = "cast", .inputs = {count}, .shape = recording_[count].shape});
  if (is_whole && recording_[count].shape == shape) return count;
  const RecordedStep rest = filled(shape, is_whole ? 0 : firsts[0], is_integral);
  return add(step_like(rest, "add", {count, add(rest)}));
}

// 1, but 0 above the diagonal that ends in the last corner, or 0 for padding, or both.
std::optional<StepId> Merger::as_mask(const Tensors& tensors) {
  const int rank = tensors[0].shape().rank();
  const auto fits = [&](bool causal, StepId padding, int axis) {
    return all_follow(tensors, [&](size_t t, const ElementPlace& place) {
      const Shape& shape = place.shape;
      if (causal && place[-1] > place[-2] + shape[-1] - shape[-2]) return 0;
      if (padding == kNoStep) return 1;
      const Tensor& mask = traced(padding, t).step.values;
      if (mask.shape() != Shape{shape[0], shape[axis]}) return -1;
      return mask.ints()[place[0] * shape[axis] + place[axis]];
    });
  };
  const auto make = [&](bool causal, StepId padding, int axis) {
    const std::vector<SymbolicSize> shape = shape_of(tensors);
    const RecordedStep ones = filled(shape, 1, tensors[0].dtype() == DType::kI32);
    StepId mask = add(ones);
    const auto require = [&](RecordedStep condition) {
      RecordedStep cast{.op = "cast", .shape = condition.shape, .is_integral = ones.is_integral};
      condition.is_integral = true;
      cast.inputs = {add(condition)};
      mask = add(step_like(ones, "multiply", {mask, add(cast)}));
    };
    if (causal) {
      const SymbolicSize offset = formula_for(
          sampled([&](size_t t) { return tensors[t].shape()[-1] - tensors[t].shape()[-2]; }));
      require({.op = "compare",
               .inputs = {places_along(rank - 1, shape, {}), places_along(rank - 2, shape, offset)},
               .settings = {{"kind", static_cast<double>(Comparison::kLessOrEqual)}},
               .shape = only_along(shape, {rank - 2, rank - 1})});
    }
    if (padding != kNoStep) {
      const std::vector<SymbolicSize> spread = only_along(shape, {0, axis});
      require({.op = "reshape", .inputs = {step_for(padding)}, .sizes = spread, .shape = spread});
    }
    return mask;
  };
  if (rank > 1 && fits(true, kNoStep, 0)) return make(true, kNoStep, 0);
  for (const StepId padding : {model_input("mask", false), model_input("mask", true)}) {
    for (int axis = 1; padding != kNoStep && axis < rank; ++axis) {
      for (const bool causal : {false, true}) {
        if (fits(causal, padding, axis)) return make(causal, padding, axis);
      }
    }
  }
  return std::nullopt;
}

// Where a block has more or fewer keys than tokens, attention moves the model's counts to match.
std::optional<StepId> Merger::as_shifted_counts(StepId op, size_t input, const RecordedStep& step) {
  if (maker_of(op, input) != kNoStep) return std::nullopt;
  Tensors tensors;
  for (const TracedPass& trace : traces_) tensors.push_back(trace.ops[op].inputs[input].tensor);
  if (std::ranges::any_of(tensors, [](const Tensor& tensor) { return !tensor; }))
    return std::nullopt;
  const bool in_encoder = op <= traces_.front().memory;
  const Samples extra = sampled([&](size_t t) {
    return traced(op, t).numbers[0] - (in_encoder ? 0 : traces_[t].extent[kPastLength]);
  });
  for (const char* name : {"starts", "lengths", "prefix_lengths"}) {
    const StepId counts = model_input(name, in_encoder);
    const auto expected = [&](size_t t, const ElementPlace& place) -> int64_t {
      const Tensor& own = traced(counts, t).step.values;
      if (own.shape() != place.shape) return -1;
      return std::max<int64_t>(0, own.ints()[place.index] + extra[t]);
    };
    if (counts == kNoStep || !all_follow(tensors, expected)) continue;
    const StepId given = step_for(counts);
    RecordedStep shifted = step_like(recording_[given], "shifted", {given});
    shifted.sizes = {known(formula_near(extra, op, step, 1))};
    return add(shifted);
  }
  return std::nullopt;
}

}  // namespace tapeformer
