#include "train/formats/onnx_tracer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "nn/pooling.h"
#include "nn/positions.h"

namespace tapeformer {
namespace {

[[noreturn]] void refuse_changing_graph(std::string_view op) {
  refuse(
      "at the op {}, it computes something else for another batch size, length or text. An export "
      "follows only ops, so compute with those, and not with arrays or branches that depend on the "
      "input",
      op);
}

auto identity_of(const Tensor& tensor) {
  return std::tuple<const void*, OnnxGraph::Integers, DType>(
      TensorInternals::address(tensor), {tensor.shape().begin(), tensor.shape().end()},
      tensor.dtype());
}

// A constant of dynamic shape that a graph can make at any size.
struct ConstantPattern {
  enum Kind {
    kBuckets,  // of a relative bias, in a causal stack or not
    kCount,    // up from the first value along `axis`, as numpy.arange gives, or else that value
    kMask,     // 1, but 0 for padding along `axis`, and above the diagonal if causal
  };
  Kind kind;
  int axis = -1;  // -1 for none
  bool causal = false;

  // `lengths` has the number of tokens in each row of the batch, if that is padded.
  bool fits(const std::vector<float>& values, const Shape& shape, const Tensor& lengths) const {
    if (kind == kBuckets) {
      return std::ranges::equal(relative_buckets(shape[0] / 2, !causal).ints(), values, {},
                                [](int32_t id) { return static_cast<float>(id); });
    }
    const bool padded = kind == kMask && axis > 0;
    if (padded && (!lengths || lengths.elements() != shape[0])) return false;
    const std::span<const int32_t> ends = padded ? lengths.ints() : std::span<const int32_t>();
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const auto place = [&](int along) {
        return i /
               std::accumulate(shape.begin() + along + 1, shape.end(), int64_t{1},
                               std::multiplies()) %
               shape[along];
      };
      const bool hidden = (padded && place(axis) >= ends[place(0)]) ||
                          (causal && place(shape.rank() - 1) > place(shape.rank() - 2));
      const float counted = values[0] + static_cast<float>(axis < 0 ? 0 : place(axis));
      if (values[i] != (kind == kCount ? counted : hidden ? 0 : 1)) return false;
    }
    return !values.empty();
  }
};

std::vector<ConstantPattern> patterns_for(const Tensor& tensor) {
  using enum ConstantPattern::Kind;
  const int rank = tensor.shape().rank();
  std::vector<ConstantPattern> all;
  if (rank == 1 && tensor.dtype() == DType::kI32) all = {{kBuckets, -1, true}, {kBuckets}};
  for (int axis = -1; axis < rank; ++axis) all.push_back({kCount, axis});
  if (rank > 1) all.push_back({kMask, -1, true});
  for (int axis = 1; axis < rank; ++axis)
    all.insert(all.end(), {{kMask, axis}, {kMask, axis, true}});
  return all;
}

}  // namespace

OnnxTracer::OnnxTracer(OnnxGraph& graph, const Parameters& parameters, bool is_long,
                       const Trace* other)
    : graph_(graph), lower_(graph), is_long_(is_long), other_(other) {
  for (const Parameter& parameter : parameters.all()) {
    const ParameterSpec& spec = parameter.spec();
    bind(parameter.var().value(),
         graph.weights(spec.name, parameter.var().value(), spec.shape.rank() == 1));
  }
}

Tensor OnnxTracer::bind(const Tensor& tensor, const Value& value) {
  known_[identity_of(tensor)] = {tensor, value};
  return tensor;
}

void OnnxTracer::add_dynamic_axes(const Tensor& ids) {
  const std::vector<Size> sizes = sizes_of(ids.shape());
  for (int64_t i = 0; i < std::ssize(sizes); ++i)
    dynamic_axes_.push_back({sizes[i], value_of(ids), i});
}

Tensor OnnxTracer::bind_padding(const Tensor& lengths, const Value& mask) {
  padding_mask_ = mask;
  lengths_ = bind(
      lengths, graph_.node("ReduceSum", {mask, graph_.integers({1})}, {{"keepdims", int64_t{0}}}));
  return lengths;
}

OnnxTracer::Value OnnxTracer::value_of(const Tensor& tensor) {
  if (!tensor) return "";
  if (!known_.contains(identity_of(tensor))) bind(tensor, constant_of(tensor));
  return known_[identity_of(tensor)].second;
}

void OnnxTracer::check_same(const Trace& a, const Trace& b) {
  const auto [left, right] =
      std::ranges::mismatch(a.steps, b.steps, {}, &Step::results, &Step::results);
  if (left != a.steps.end()) refuse_changing_graph(left->op);
  if (right != b.steps.end()) refuse_changing_graph(right->op);
}

// ---- Sizes

std::vector<OnnxTracer::Size> OnnxTracer::sizes_of(const Integers& numbers) {
  const size_t index = trace_.sizes.size();
  trace_.sizes.push_back(numbers);
  if (other_ != nullptr &&
      (index >= other_->sizes.size() || other_->sizes[index].size() != numbers.size()))
    refuse_changing_graph(trace_.steps.back().op);
  std::vector<Size> sizes;
  for (size_t i = 0; i < numbers.size(); ++i) {
    const int64_t there = other_ != nullptr ? other_->sizes[index][i] : numbers[i];
    sizes.push_back(is_long_ ? Size{there, numbers[i]} : Size{numbers[i], there});
  }
  return sizes;
}

// A scalar in the graph: a constant, the size of a dynamic or a nearby axis, or such a size plus a
// constant, as in length - 1.
std::optional<OnnxTracer::Value> OnnxTracer::find_size(Size size, const std::vector<Axis>& nearby) {
  if (size.is_fixed()) return graph_.integer(size.in_long);
  std::vector<Axis> axes = nearby;
  axes.insert(axes.end(), dynamic_axes_.begin(), dynamic_axes_.end());
  const auto exact = std::ranges::find(axes, size, &Axis::size);
  if (exact != axes.end()) return lower_.size(exact->owner, exact->index);
  for (const Axis& axis : axes) {
    const int64_t offset = size.in_long - axis.size.in_long;
    if (size.in_short - axis.size.in_short == offset)
      return lower_.add(lower_.size(axis.owner, axis.index), graph_.integer(offset));
  }
  return std::nullopt;
}

OnnxTracer::Value OnnxTracer::scalar_size(Size size) {
  const std::optional<Value> found = find_size(size);
  if (!found) refuse_changing_graph(trace_.steps.back().op);
  return *found;
}

OnnxTracer::Value OnnxTracer::vector_of(const Values& scalars) {
  Values parts;
  for (const Value& scalar : scalars) parts.push_back(lower_.reshaped(scalar, {1}));
  return lower_.joined(parts);
}

// In a Reshape, 0 keeps the input's size, and one size may be -1, for what is left.
OnnxTracer::Value OnnxTracer::reshape_op(const Value& x, const Shape& from, const Shape& to) {
  std::vector<Axis> own;
  for (const Size size : sizes_of(from)) own.push_back({size, x, std::ssize(own)});
  const std::vector<Size> sizes = sizes_of(to);
  Integers plain;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const bool kept = i < own.size() && own[i].size == sizes[i];
    plain.push_back(kept ? 0 : sizes[i].is_fixed() ? sizes[i].in_long : -1);
  }
  if (std::ranges::count(plain, -1) <= 1) return lower_.reshaped(x, plain);
  Values scalars;
  for (const Size size : sizes)
    scalars.push_back(find_size(size, own).value_or(graph_.integer(-1)));
  if (std::ranges::count(scalars, graph_.integer(-1)) > 1) refuse_changing_graph("reshape");
  return graph_.node("Reshape", {x, vector_of(scalars)});
}

// One end of a slice of an axis of size `whole`. In a Slice, a negative bound counts from the end,
// and one past either end is cut back to it.
OnnxTracer::Value OnnxTracer::slice_bound(Size bound, Size whole) {
  const Size from_end = {bound.in_short - whole.in_short, bound.in_long - whole.in_long};
  if (bound.is_fixed()) return graph_.integers({bound.in_long});
  if (from_end.is_fixed()) return graph_.integers({bound == whole ? INT64_MAX : from_end.in_long});
  if (const std::optional<Value> found = find_size(bound)) return vector_of({*found});
  // Such as x[:, :8] and x[:, -8:], where the short input has fewer than 8 tokens.
  if (!whole.is_fixed() && bound.in_short == whole.in_short)
    return graph_.integers({bound.in_long});
  if (whole.is_fixed() || bound.in_short != 0) refuse_changing_graph("slice");
  return graph_.integers({from_end.in_long});
}

// A tensor that no op made. If its shape is dynamic, the graph must be able to make it at any size.
OnnxTracer::Value OnnxTracer::constant_of(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  const std::vector<Size> sizes = sizes_of(shape);
  if (std::ranges::all_of(sizes, &Size::is_fixed)) {
    sizes_of(
        Integers{0});  // the first pass cannot tell what is fixed, so every constant has an entry
    return graph_.constant(tensor);
  }
  const std::vector<float> values = cast(Var(tensor), DType::kF32).value().to_vector();
  const auto fits = [&](const ConstantPattern& pattern) {
    return pattern.fits(values, shape, lengths_);
  };
  // A short tensor can fit several patterns, so the long one decides.
  const std::vector<ConstantPattern> patterns = patterns_for(tensor);
  const int64_t index =
      sizes_of(Integers{std::ranges::find_if(patterns, fits) - patterns.begin()})[0].in_long;
  if (index >= std::ssize(patterns) || !fits(patterns[index]))
    refuse_changing_graph(trace_.steps.back().op);
  const auto [kind, axis, causal] = patterns[index];
  // The long input reaches as far as the buckets change, and attention clips distances to that.
  if (kind == ConstantPattern::kBuckets)
    return graph_.constant(relative_buckets(sizes[0].in_long / 2, !causal));

  const auto spread = [&](const Value& x, int along, int64_t rows) {
    Integers sizes_there(shape.rank(), 1);
    sizes_there[0] = rows;
    sizes_there[along] = -1;
    return lower_.reshaped(x, sizes_there);
  };
  const auto places = [&](int along) {
    return spread(lower_.count_to(scalar_size(sizes[along])), along, 1);
  };
  const int64_t type = tensor.dtype() == DType::kI32 ? OnnxGraph::kInt64 : OnnxGraph::kFloat;
  Value filling =
      type == OnnxGraph::kInt64 ? graph_.integer(tensor.ints()[0]) : graph_.number(values[0]);
  if (axis >= 0) {
    filling = kind == ConstantPattern::kCount ? lower_.add(lower_.as(type, places(axis)), filling)
                                              : lower_.as(type, spread(padding_mask_, axis, 0));
  }
  if (causal) {
    const Value below =
        graph_.node("LessOrEqual", {places(shape.rank() - 1), places(shape.rank() - 2)});
    filling = lower_.times(filling, lower_.as(type, below));
  }
  Values scalars;
  for (const Size size : sizes) scalars.push_back(scalar_size(size));
  return graph_.node("Expand", {filling, vector_of(scalars)});
}

// ---- Ops

// A refusal is held back until `finish`, since it would have to pass through the block's own code.
void OnnxTracer::record(const Op& op, const std::vector<Var>& outputs) try {
  if (!outputs.empty() && !refusal_) add_op(op, outputs);
} catch (const InputError&) {
  refusal_ = std::current_exception();
}

OnnxTracer::Trace OnnxTracer::finish(const Var& result) {
  record({"detach", {result}}, {result});
  if (refusal_) std::rethrow_exception(refusal_);
  return trace_;
}

void OnnxTracer::add_op(const Op& op, const std::vector<Var>& outputs) {
  const size_t index = trace_.steps.size();
  Values& results = trace_.steps.emplace_back(Step{std::string(op.name)}).results;
  if (other_ != nullptr && (index >= other_->steps.size() || other_->steps[index].op != op.name))
    refuse_changing_graph(op.name);
  Values in;
  for (const Var& input : op.inputs) in.push_back(value_of(input.value()));
  try {
    if (op.onnx) {
      results = op.onnx(graph_, in);
    } else if (op.name == "add_norm") {
      const auto options = std::any_cast<NormOptions>(op.attributes);
      const Value sum = lower_.add(lower_.times(in[0], options.stream_scale), in[1]);
      results = {sum, lower_.norm(sum, in[2], in[3], options)};
    } else {
      results = {general_op(op, in, outputs[0].value())};
    }
  } catch (const std::bad_any_cast&) {  // a custom op that has the name of a built-in one
    results = {""};
  }
  if (!op.onnx && results[0].empty())
    refuse("the op {} has no ONNX form. Give it one, in Op::onnx", op.name);
  if (results.size() != outputs.size() ||
      !std::ranges::all_of(results, [&](const Value& value) { return graph_.has(value); }))
    refuse("the ONNX form of the op {} must return a value of the graph for each of its outputs",
           op.name);
  for (size_t i = 0; i < outputs.size(); ++i) bind(outputs[i].value(), results[i]);
}

// Each of these three returns nothing for an op that it does not know.
OnnxTracer::Value OnnxTracer::general_op(const Op& op, const Values& in, const Tensor& result) {
  static const std::map<std::string_view, std::string> same_in_onnx = {
      {"add", "Add"},        {"subtract", "Sub"},    {"multiply", "Mul"},
      {"divide", "Div"},     {"matmul", "MatMul"},   {"exp", "Exp"},
      {"log", "Log"},        {"tanh", "Tanh"},       {"sigmoid", "Sigmoid"},
      {"sqrt", "Sqrt"},      {"softmax", "Softmax"}, {"log_softmax", "LogSoftmax"},
      {"detach", "Identity"}};
  if (in.empty()) return "";
  if (same_in_onnx.contains(op.name)) return graph_.node(same_in_onnx.at(op.name), in);
  const Shape& shape = op.inputs[0].shape();
  const auto axis = [&] { return int64_t{std::any_cast<int>(op.attributes)}; };
  if (op.name == "log_sigmoid")
    return graph_.node("Neg", {graph_.node("Softplus", {graph_.node("Neg", in)})});
  if (op.name == "cast")
    return lower_.as(result.dtype() == DType::kI32 ? OnnxGraph::kInt64 : OnnxGraph::kFloat, in[0]);
  if (op.name == "compare") {
    const auto kind = std::any_cast<Comparison>(op.attributes);  // never a "greater"
    const Value holds =
        graph_.node(kind == Comparison::kLess          ? "Less"
                    : kind == Comparison::kLessOrEqual ? "LessOrEqual"
                                                       : "Equal",
                    {lower_.as(OnnxGraph::kFloat, in[0]), lower_.as(OnnxGraph::kFloat, in[1])});
    return lower_.as(OnnxGraph::kInt64,
                     kind == Comparison::kNotEqual ? graph_.node("Not", {holds}) : holds);
  }
  if (op.name == "where" && in.size() == 3)
    return graph_.node("Where", {lower_.as(OnnxGraph::kBool, in[0]), in[1], in[2]});
  if (op.name == "concat") return graph_.node("Concat", in, {{"axis", axis()}});
  if (op.name == "cumsum") return graph_.node("CumSum", {in[0], graph_.integer(axis())});
  if (op.name == "top_k") return lower_.top_k_indices(in[0], std::any_cast<int64_t>(op.attributes));
  if (op.name == "reshape") return reshape_op(in[0], shape, result.shape());
  if (op.name == "gather") {
    const auto picks = std::any_cast<GatherAttributes>(op.attributes);
    return graph_.node("GatherElements", {in[0], value_of(picks.indices)},
                       {{"axis", int64_t{picks.axis}}});
  }
  if (op.name == "slice") {
    const auto range = std::any_cast<SliceAttributes>(op.attributes);
    const std::vector<Size> sizes = sizes_of(Integers{range.begin, range.end, shape[range.axis]});
    return graph_.node("Slice", {in[0], slice_bound(sizes[0], sizes[2]),
                                 slice_bound(sizes[1], sizes[2]), graph_.integers({range.axis})});
  }
  if (op.name != "transpose" && op.name != "sum" && op.name != "mean")
    return layer_op(op, in, result.shape());
  const auto [first, second] = std::any_cast<std::pair<int, int>>(op.attributes);
  Integers axes(shape.rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (op.name == "transpose") {
    std::swap(axes[first], axes[second]);
    return lower_.permuted(in[0], axes);
  }
  axes = {axes.begin() + first, axes.begin() + second};
  if (axes.empty()) return in[0];
  if (op.name == "mean")
    return graph_.node("ReduceMean", in, {{"axes", axes}, {"keepdims", int64_t{0}}});
  return graph_.node("ReduceSum", {in[0], graph_.integers(axes)}, {{"keepdims", int64_t{0}}});
}

OnnxTracer::Value OnnxTracer::layer_op(const Op& op, const Values& in, const Shape& result) {
  const auto columns = [&](size_t input) { return op.inputs[input].value().columns(); };
  const auto number = [&] { return std::any_cast<int64_t>(op.attributes); };
  if (op.name == "linear" && in.size() == 3) return lower_.linear(in[0], in[1], in[2]);
  if (op.name == "norm") {
    const auto options = std::any_cast<NormOptions>(op.attributes);
    return lower_.norm(in[0], in[1], in[2], options);
  }
  if (op.name == "activation") {
    const auto kind = std::any_cast<Activation>(op.attributes);
    return lower_.activation(kind, lower_.add(in[0], in[1]), columns(0));
  }
  if (op.name == "embedding") {
    const auto attributes = std::any_cast<EmbeddingAttributes>(op.attributes);
    return lower_.times(graph_.node("Gather", {in[0], value_of(attributes.ids)}), attributes.scale);
  }
  if (op.name == "normed_linear") {
    const NormOptions options{NormKind::kRmsNorm, std::any_cast<float>(op.attributes)};
    return lower_.linear(lower_.norm(in[0], graph_.number(1), "", options), in[1], "");
  }
  if (op.name == "mix")
    return lower_.mix({in.begin(), in.end() - 1}, in.back(), number(), result[-1] / number());
  if (op.name == "sinkhorn") {
    const auto call = std::any_cast<kernel::Sinkhorn>(op.attributes);
    return lower_.sinkhorn(in[0], call.size, call.rounds);
  }
  if (op.name == "pool") {
    const auto attributes = std::any_cast<PoolAttributes>(op.attributes);
    return lower_.pool(in[0], mask_of(attributes.lengths, lower_.places(in[0])), attributes.kind);
  }
  if (op.name == "top_k_mask") return lower_.top_k_mask(in[0], number());
  if (op.name == "take_rows")
    return graph_.node("GatherND", {in[0], lower_.chosen_rows(in.back(), number())});
  if (op.name == "put_rows")
    return lower_.put_rows({in.begin(), in.end() - 1}, in.back(), result[-1]);
  return attention_op(op, in);
}

OnnxTracer::Value OnnxTracer::attention_op(const Op& op, const Values& in) {
  const auto columns = [&](size_t input) { return op.inputs[input].value().columns(); };
  if (op.name == "query_key_norm") {
    const auto attributes = std::any_cast<QueryKeyNormAttributes>(op.attributes);
    return lower_.query_key_norm(in[0], {in[1], in[2]}, {columns(1), columns(2)}, attributes);
  }
  if (op.name == "rope") {
    const auto options = std::any_cast<RopeOptions>(op.attributes);
    const Value positions =
        options.positions ? value_of(options.positions)
                          : positions_from(sizes_of(Integers{options.first_position})[0], in[0]);
    if (op.inputs[0].shape().rank() == 3) return lower_.rope(in[0], positions, options);
    return lower_.reshaped(lower_.rope(lower_.reshaped(in[0], {0, 0, -1}), positions, options),
                           {0, 0, -1, options.heads.size});
  }
  if (op.name == "attention_range") {
    const auto mask = std::any_cast<AttentionMask>(op.attributes);
    const Lowering::KeyRange range = range_of(mask, op, in);
    const Value bias =
        graph_.node("Where", {lower_.seen(range, 4), graph_.number(0), graph_.number(-INFINITY)});
    const Value one = graph_.integer(1);
    return graph_.node("Expand",
                       {bias, vector_of({one, one, lower_.size(in[0], 1), lower_.size(in[1], 1)})});
  }
  if (op.name != "attention") return "";
  const auto options = std::any_cast<AttentionOptions>(op.attributes);
  const int64_t reach = sizes_of(Integers{op.inputs[2].value().rows() / 2})[0].in_long;
  return lower_.attention({in[0], in[1], in[2], range_of(options.mask, op, in), columns(1), reach},
                          options);
}

// first, first + 1, ... along the second axis of x.
OnnxTracer::Value OnnxTracer::positions_from(Size first, const Value& x) {
  return lower_.add(lower_.places(x), first == Size{0, 0} ? "" : scalar_size(first));
}

// [batch, keys]: 1 for each key within its row's length. `keys` holds their positions.
OnnxTracer::Value OnnxTracer::mask_of(const Tensor& lengths, const Value& keys) {
  if (!lengths) return "";
  const Value value = value_of(lengths);
  if (value == value_of(lengths_)) return padding_mask_;
  return lower_.as(OnnxGraph::kInt64, graph_.node("Less", {keys, lower_.reshaped(value, {-1, 1})}));
}

// The first two inputs of the op are the queries and the keys.
Lowering::KeyRange OnnxTracer::range_of(const AttentionMask& mask, const Op& op, const Values& in) {
  const Value places = lower_.places(in[1]);
  // In a block, the queries end where the keys do, unless there are fewer keys.
  const int64_t more_keys = op.inputs[1].shape()[1] - op.inputs[0].shape()[1];
  const std::vector<Size> first =
      sizes_of(Integers{mask.first_query, std::max<int64_t>(0, more_keys)});
  const auto aligned_at_the_end = [&] {
    const Value more = graph_.node("Sub", {lower_.size(in[1], 1), lower_.size(in[0], 1)});
    return lower_.add(lower_.places(in[0]), graph_.node("Max", {more, graph_.integer(0)}));
  };
  const bool follows_keys = !first[0].is_fixed() && first[0] == first[1];
  return {follows_keys ? aligned_at_the_end() : positions_from(first[0], in[0]),
          places,
          mask.causal,
          mask.window,
          mask_of(mask.key_lengths, places),
          value_of(mask.prefix_lengths),
          value_of(mask.key_starts)};
}

}  // namespace tapeformer
