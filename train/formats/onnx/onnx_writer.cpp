#include "train/formats/onnx/onnx_writer.h"

#include <algorithm>
#include <numeric>

#include "nn/positions.h"

namespace tapeformer {

OnnxWriter::Value OnnxWriter::input(const std::string& name, bool of_source) {
  if (const auto given = inputs_.find({name, of_source}); given != inputs_.end())
    return given->second;
  const auto dimension = [&](Dimension which) {
    SymbolicSize own;
    own.factors[which] = 1;
    return size(own);
  };
  if (name == "positions") {
    const Value length = dimension(of_source ? kSourceLength : kLength);
    const bool follows_others = !of_source && !dimensions_[kPastLength].first.empty();
    return graph_.node("Expand", {lower_.add(lower_.count_to(length),
                                             follows_others ? dimension(kPastLength) : ""),
                                  lower_.vector_of({dimension(kBatchSize), length})});
  }
  check((name == "starts" || name == "lengths") && inputs_.contains({"mask", of_source}),
        "the ONNX graph has no input for the {}", name);
  const auto count = [&](const Value& marks) {
    return graph_.node("ReduceSum", {marks, graph_.integers({1})}, {{"keepdims", int64_t{0}}});
  };
  const Value mask = input("mask", of_source);
  const Value so_far = graph_.node("CumSum", {mask, graph_.integer(1)});
  const Value starts =
      count(lower_.as(OnnxGraph::kInt64, graph_.node("Equal", {so_far, graph_.integer(0)})));
  return name == "starts" ? starts : lower_.add(starts, count(mask));
}

OnnxWriter::Value OnnxWriter::write(StepId result,
                                    const std::function<void(StepId, const Value&)>& on_cache) {
  std::vector<bool> missing(result + 1);
  missing[result] = true;
  for (StepId id = result; id >= 0; --id) {
    missing[id] = missing[id] && !values_.contains(id) && !by_head_.contains(id);
    for (const StepId input : pass_[id].inputs) {
      if (missing[id] && input != kNoStep) missing[input] = true;
    }
  }
  for (StepId id = 0; id <= result; ++id) {
    if (!missing[id]) continue;
    if (pass_[id].op == "cache") {
      on_cache(id, without_padding(pass_[id]));
    } else {
      values_[id] = compute(pass_[id]);
    }
  }
  return value_of(result);
}

OnnxWriter::Value OnnxWriter::value_of(StepId id) {
  if (id == kNoStep) return "";
  const auto split = by_head_.find(id);
  return split != by_head_.end() ? lower_.packed(split->second.first) : values_.at(id);
}

OnnxWriter::Value OnnxWriter::without_padding(const RecordedStep& cache) {
  Value x = value_of(cache.inputs[0]);
  if (cache.inputs[1] == kNoStep) return x;
  const Value own =
      graph_.node("Slice", {value_of(cache.inputs[1]), vector_of({{.factors = {0, 0, 1}}}),
                            graph_.integers({kToTheEnd}), graph_.integers({1})});
  Integers spread(cache.rank(), 1);
  spread[0] = spread[1] = 0;
  return graph_.node(
      "Where", {lower_.as(OnnxGraph::kBool, lower_.reshaped(own, spread)), x, graph_.number(0)});
}

// ---- Sizes

OnnxWriter::Value OnnxWriter::size(const SymbolicSize& size) {
  Value sum = size.owner != kNoStep ? lower_.size(value_of(size.owner), size.axis) : "";
  for (int dimension = 0; dimension < kDimensions; ++dimension) {
    const int64_t factor = size.factors[dimension];
    if (factor == 0) continue;
    const Value own = lower_.size(dimensions_[dimension].first, dimensions_[dimension].second);
    sum = lower_.add(factor == 1 ? own : lower_.times(own, graph_.integer(factor)), sum);
  }
  return size.constant != 0 || sum.empty() ? lower_.add(graph_.integer(size.constant), sum) : sum;
}

// One that is not known becomes -1.
OnnxWriter::Value OnnxWriter::vector_of(const std::vector<SymbolicSize>& sizes) {
  Integers fixed;
  for (const SymbolicSize& each : sizes) {
    if (each.is_fixed()) fixed.push_back(each.constant);
  }
  if (fixed.size() == sizes.size()) return graph_.integers(fixed);
  Values scalars;
  for (const SymbolicSize& each : sizes)
    scalars.push_back(each.is_known ? size(each) : graph_.integer(-1));
  return lower_.vector_of(scalars);
}

// In a Reshape, 0 keeps the input's size, and one size may be -1, for what is left. Such a constant
// shape lets a runtime work out more before it runs.
OnnxWriter::Value OnnxWriter::reshape_step(const RecordedStep& step, const Value& x) {
  const std::vector<SymbolicSize>& before = pass_[step.inputs[0]].shape;
  Integers plain;
  for (int axis = 0; axis < step.rank(); ++axis) {
    const SymbolicSize& wanted = step.sizes[axis];
    const bool kept =
        axis < std::ssize(before) && wanted.is_known &&
        (wanted == before[axis] || wanted == SymbolicSize{.owner = step.inputs[0], .axis = axis});
    plain.push_back(kept ? 0 : wanted.is_fixed() ? wanted.constant : -1);
  }
  if (std::ranges::count(plain, -1) <= 1) return lower_.reshaped(x, plain);
  return graph_.node("Reshape", {x, vector_of(step.sizes)});
}

int64_t OnnxWriter::columns_of(const RecordedStep& step, size_t input) const {
  const SymbolicSize& columns = pass_[step.inputs.at(input)].shape.back();
  if (!columns.is_fixed()) refuse("the last axis of the op {} must have a fixed size", step.op);
  return columns.constant;
}

// ---- Steps. Each of the next three hands on those that it does not know.

OnnxWriter::Value OnnxWriter::compute(const RecordedStep& step) {
  if (step.op == "attention" || step.op == "attention_range") return attention_step(step);
  Values in;
  for (const StepId input : step.inputs) in.push_back(value_of(input));
  return given_step(step, in);
}

OnnxWriter::Value OnnxWriter::given_step(const RecordedStep& step, const Values& in) {
  const std::string& op = step.op;
  if (op == "input") return input(step.name, step.whole("source") != 0);
  if (op == "parameter") return graph_.weights(step.name, step.values, step.rank() == 1);
  if (op == "constant") return graph_.constant(step.values);
  if (op == "identity" || op == "detach" || op == "keep") return in[0];
  if (op == "size") return size(step.sizes[0]);
  if (op == "full") {
    const Value value = step.is_integral ? graph_.integer(step.whole("value"))
                                         : graph_.number(static_cast<float>(step.number("value")));
    return graph_.node("Expand", {value, vector_of(step.sizes)});
  }
  if (op == "arange") {
    return lower_.add(lower_.count_to(size(step.sizes[1])),
                      step.sizes[0] == SymbolicSize() ? "" : size(step.sizes[0]));
  }
  if (op == "shifted")
    return graph_.node("Max", {lower_.add(in[0], size(step.sizes[0])), graph_.integer(0)});
  if (op == "relative_buckets") {
    const Value reach = size(step.sizes[0]), middle = graph_.integer(kFarthestBucketDistance);
    const Value rows = graph_.node(
        "Range", {graph_.node("Sub", {middle, reach}),
                  lower_.add(lower_.add(middle, reach), graph_.integer(1)), graph_.integer(1)});
    const Value last = graph_.integer(2 * kFarthestBucketDistance);
    return graph_.node("Gather", {in[0], graph_.node("Clip", {rows, graph_.integer(0), last})});
  }
  if (op == "onnx_node") {
    return graph_.node_outputs(step.onnx_operator, in, step.onnx_attributes,
                               static_cast<int>(step.whole("outputs")))[step.whole("output")];
  }
  if (op == "onnx_integers") {
    const OnnxGraph::Attribute& value = step.onnx_attributes[0].second;
    const auto* one = std::get_if<int64_t>(&value);
    return one != nullptr ? graph_.integer(*one) : graph_.integers(std::get<Integers>(value));
  }
  return general_step(step, in);
}

OnnxWriter::Value OnnxWriter::general_step(const RecordedStep& step, const Values& in) {
  static const std::map<std::string, std::string> same_in_onnx = {
      {"add", "Add"},         {"subtract", "Sub"},    {"multiply", "Mul"},
      {"divide", "Div"},      {"matmul", "MatMul"},   {"exp", "Exp"},
      {"log", "Log"},         {"tanh", "Tanh"},       {"sigmoid", "Sigmoid"},
      {"sqrt", "Sqrt"},       {"softmax", "Softmax"}, {"log_softmax", "LogSoftmax"},
      {"embedding", "Gather"}};
  const std::string& op = step.op;
  if (same_in_onnx.contains(op)) return graph_.node(same_in_onnx.at(op), in);
  if (op == "log_sigmoid")
    return graph_.node("Neg", {graph_.node("Softplus", {graph_.node("Neg", in)})});
  if (op == "cast")
    return lower_.as(step.is_integral ? OnnxGraph::kInt64 : OnnxGraph::kFloat, in[0]);
  if (op == "compare") {
    const auto kind = static_cast<Comparison>(step.whole("kind"));
    const Value holds =
        graph_.node(kind == Comparison::kLess          ? "Less"
                    : kind == Comparison::kLessOrEqual ? "LessOrEqual"
                                                       : "Equal",
                    {lower_.as(OnnxGraph::kFloat, in[0]), lower_.as(OnnxGraph::kFloat, in[1])});
    return lower_.as(OnnxGraph::kInt64,
                     kind == Comparison::kNotEqual ? graph_.node("Not", {holds}) : holds);
  }
  if (op == "where")
    return graph_.node("Where", {lower_.as(OnnxGraph::kBool, in[0]), in[1], in[2]});
  if (op == "concat") return graph_.node("Concat", in, {{"axis", step.whole("axis")}});
  if (op == "cumsum") return graph_.node("CumSum", {in[0], graph_.integer(step.whole("axis"))});
  if (op == "top_k") return lower_.top_k_indices(in[0], step.whole("k"));
  if (op == "reshape") return reshape_step(step, in[0]);
  if (op == "gather") return graph_.node("GatherElements", in, {{"axis", step.whole("axis")}});
  if (op == "slice") {
    return graph_.node("Slice", {in[0], vector_of({step.sizes[0]}), vector_of({step.sizes[1]}),
                                 graph_.integers({step.whole("axis")})});
  }
  if (op != "transpose" && op != "sum" && op != "mean") return layer_step(step, in);
  const int64_t first = step.whole("first"), second = step.whole("second");
  Integers axes(pass_[step.inputs[0]].rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (op == "transpose") {
    std::swap(axes[first], axes[second]);
    return lower_.permuted(in[0], axes);
  }
  axes = {axes.begin() + first, axes.begin() + second};
  if (axes.empty()) return in[0];
  if (op == "mean")
    return graph_.node("ReduceMean", in, {{"axes", axes}, {"keepdims", int64_t{0}}});
  return graph_.node("ReduceSum", {in[0], graph_.integers(axes)}, {{"keepdims", int64_t{0}}});
}

OnnxWriter::Value OnnxWriter::layer_step(const RecordedStep& step, const Values& in) {
  const std::string& op = step.op;
  if (op == "linear") return lower_.linear(in[0], in[1], in[2]);
  if (op == "norm") return lower_.norm(in[0], in[1], in[2], norm_options_of(step));
  if (op == "activation") {
    const auto kind = static_cast<Activation>(step.whole("kind"));
    return lower_.activation(kind, in[0], is_gated(kind) ? columns_of(step, 0) : 0);
  }
  if (op == "mix") {
    return lower_.mix({in.begin(), in.end() - 1}, in.back(), step.whole("width"),
                      step.shape.back().constant / step.whole("width"));
  }
  if (op == "sinkhorn") return lower_.sinkhorn(in[0], step.whole("size"), step.whole("rounds"));
  if (op == "pool") return lower_.pool(in[0], in[1], static_cast<Pooling>(step.whole("kind")));
  if (op == "top_k_mask") return lower_.top_k_mask(in[0], step.whole("k"));
  if (op == "take_rows")
    return graph_.node("GatherND", {in[0], lower_.chosen_rows(in[1], step.whole("column"))});
  if (op == "put_rows")
    return lower_.put_rows({in.begin(), in.end() - 1}, in.back(), columns_of(step, 0));
  if (op == "query_key_norm") {
    return lower_.query_key_norm(in[0], {in[1], in[2]}, {columns_of(step, 1), columns_of(step, 2)},
                                 {heads_of(step), norm_options_of(step)});
  }
  if (op != "rope") refuse("the op {} has no ONNX form", op);
  const RopeOptions options = rope_options_of(step);
  if (step.rank() == 3) return lower_.rope(in[0], in[1], options);
  return lower_.reshaped(lower_.rope(lower_.reshaped(in[0], {0, 0, -1}), in[1], options),
                         {0, 0, -1, options.heads.size});
}

OnnxWriter::Value OnnxWriter::attention_step(const RecordedStep& step) {
  const auto in = [&](size_t input) { return value_of(step.inputs[input]); };
  const auto range_over = [&](const Value& keys) {
    const Value queries = lower_.size(in(0), 1);
    const Value first =
        step.sizes.empty()
            ? graph_.node("Max", {graph_.node("Sub", {keys, queries}), graph_.integer(0)})
            : size(step.sizes[0]);
    return Lowering::KeyRange{lower_.add(lower_.count_to(queries), first),
                              lower_.count_to(keys),
                              step.whole("causal") != 0,
                              step.whole("window"),
                              in(3),
                              in(4),
                              in(5),
                              in(6)};
  };
  if (step.op == "attention_range") {
    const Value keys = lower_.size(in(1), 1), one = graph_.integer(1);
    const Value bias = graph_.node(
        "Where", {lower_.seen(range_over(keys), 4), graph_.number(0), graph_.number(-INFINITY)});
    return graph_.node("Expand", {bias, lower_.vector_of({one, one, lower_.size(in(0), 1), keys})});
  }
  const Heads heads = heads_of(step);
  const auto split = by_head_.find(step.inputs[1]);
  const bool is_split = split != by_head_.end() && split->second.second.keys == heads.keys &&
                        split->second.second.size == heads.size;
  const KeysAndValues attended =
      is_split ? split->second.first : lower_.by_head(in(1), columns_of(step, 1), heads);
  return lower_.attention({in(0), attended, in(2), range_over(lower_.size(attended.keys, 2))},
                          {heads,
                           static_cast<float>(step.number("scale")),
                           {},
                           static_cast<float>(step.number("cap"))});
}

}  // namespace tapeformer
