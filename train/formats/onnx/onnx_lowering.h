#pragma once

#include <cmath>
#include <numbers>

#include "autograd/ops/support.h"
#include "nn/config.h"
#include "train/formats/onnx/onnx_graph.h"

namespace tapeformer {

// The fused ops, spelt out in ONNX's. In a Reshape, 0 keeps a size, so batch and length stay free.
class Lowering {
 public:
  using Value = OnnxGraph::Value;
  using Integers = OnnxGraph::Integers;

  explicit Lowering(OnnxGraph& graph) : g_(graph) {}

  Value add(const Value& a, const Value& b) { return b.empty() ? a : g_.node("Add", {a, b}); }
  Value times(const Value& a, const Value& b) { return g_.node("Mul", {a, b}); }
  Value times(const Value& a, float factor) {
    return factor == 1 ? a : times(a, g_.number(factor));
  }

  Value as(int64_t type, const Value& x) { return g_.node("Cast", {x}, {{"to", type}}); }

  // The size of one axis of x, as a scalar.
  Value size(const Value& x, int64_t axis) {
    return g_.node("Gather", {g_.node("Shape", {x}), g_.integer(axis)});
  }
  // 0, 1, 2, ... up to but not including a scalar.
  Value count_to(const Value& end) { return g_.node("Range", {g_.integer(0), end, g_.integer(1)}); }
  // 0, 1, 2, ... along the second axis of x.
  Value places(const Value& x) { return count_to(size(x, 1)); }

  // x is [batch, length, width], and `mask` has 1 for each token that is not padding.
  Value pool(const Value& x, const Value& mask, Pooling kind) {
    if (kind == Pooling::kFirst)
      return g_.node("Gather", {x, g_.integer(0)}, {{"axis", int64_t{1}}});
    const auto floats = [&](const Value& v) { return as(OnnxGraph::kFloat, v); };
    const Value lengths = g_.node("ReduceSum", {mask, g_.integers({1})});
    const Value weights = kind == Pooling::kMean
                              ? g_.node("Div", {floats(mask), floats(lengths)})
                              : floats(g_.node("Equal", {add(places(x), g_.integer(1)), lengths}));
    return reshaped(g_.node("MatMul", {reshaped(weights, {0, 1, -1}), x}), {0, -1});
  }

  Value linear(const Value& x, const Value& weight, const Value& bias) {
    return add(g_.node("MatMul", {x, permuted(weight, {1, 0})}), bias);
  }

  // Only RMSNorm may lack a gain.
  Value norm(const Value& x, const Value& gain, const Value& bias, const NormOptions& options) {
    if (options.kind == NormKind::kLayerNorm) {
      return add(g_.node("LayerNormalization", {x, gain}, {{"epsilon", options.epsilon}}), bias);
    }
    const Value mean_square = g_.node("ReduceMean", {times(x, x)}, {{"axes", Integers{-1}}});
    const Value unit =
        g_.node("Div", {x, g_.node("Sqrt", {add(mean_square, g_.number(options.epsilon))})});
    return add(gain.empty() ? unit : times(unit, gain), bias);
  }

  Value activation(Activation kind, const Value& x, int64_t width) {
    if (!is_gated(kind)) return function_of(kind, x);
    return times(function_of(kind, columns(x, 0, width / 2)), columns(x, width / 2, width));
  }

  Value query_key_norm(const Value& x, const std::array<Value, 2>& gains,
                       const std::array<int64_t, 2>& widths,
                       const QueryKeyNormAttributes& attributes) {
    const Heads& heads = attributes.heads;
    const Integers ends = {0, heads.query_width(), heads.query_width() + heads.key_width(),
                           heads.packed_width()};
    const auto part = [&](size_t i) {
      const Value runs = reshaped(columns(x, ends[i], ends[i + 1]), {0, 0, -1, widths[i]});
      return reshaped(norm(runs, gains[i], "", attributes.options), {0, 0, -1});
    };
    return joined({part(0), part(1), columns(x, ends[2], ends[3])});
  }

  // x is packed, and the positions are [length] or [batch, length].
  Value rope(const Value& x, const Value& positions, const RopeOptions& options) {
    const Heads& heads = options.heads;
    const int64_t half = heads.size / 2;
    std::vector<float> frequencies(half);
    for (int64_t i = 0; i < half; ++i) frequencies[i] = static_cast<float>(options.frequency(i));
    const Value angles =
        times(g_.node("Unsqueeze", {as(OnnxGraph::kFloat, positions), g_.integers({-2, -1})}),
              g_.constant(Tensor::from_floats({half}, frequencies)));
    const Value cosine = g_.node("Cos", {angles});
    const Value sine = g_.node("Sin", {angles});
    const int64_t rotated = heads.query_width() + heads.key_width();
    const Value by_head = reshaped(columns(x, 0, rotated), {0, 0, -1, heads.size});
    const Value a = columns(by_head, 0, half);
    const Value b = columns(by_head, half, heads.size);
    const Value turned = joined({g_.node("Sub", {times(a, cosine), times(b, sine)}),
                                 add(times(a, sine), times(b, cosine))});
    if (heads.keys == 0) return reshaped(turned, {0, 0, -1});
    return joined({reshaped(turned, {0, 0, -1}), columns(x, rotated, heads.packed_width())});
  }

  // An AttentionMask in the graph. What is absent is empty.
  struct KeyRange {
    Value queries, keys;  // their positions
    bool causal;
    int64_t window;
    Value key_mask;                                 // [batch, keys]
    Value key_starts, key_lengths, prefix_lengths;  // [batch]
  };

  // [queries, keys]: how far each query comes after each key.
  Value distance(const KeyRange& range) {
    return g_.node("Sub", {reshaped(range.queries, {-1, 1}), range.keys});
  }

  // Whether each query sees each key, as bools that broadcast to scores of `rank` axes, of which
  // the first is the batch. Empty if all see all.
  Value seen(const KeyRange& range, int rank) {
    Integers by_row(rank, 1);
    by_row.front() = 0;
    by_row.back() = -1;
    Value all;
    const auto require = [&](const Value& condition) {
      all = all.empty() ? condition : g_.node("And", {all, condition});
    };
    const auto before = [&](const Value& ends) {
      return g_.node("Less", {range.keys, reshaped(ends, by_row)});
    };
    if (range.causal) {
      const Value earlier = g_.node("GreaterOrEqual", {distance(range), g_.integer(0)});
      require(range.prefix_lengths.empty()
                  ? earlier
                  : g_.node("Or", {earlier, before(range.prefix_lengths)}));
    }
    if (range.window > 0)
      require(g_.node("Less", {g_.node("Abs", {distance(range)}), g_.integer(range.window)}));
    if (!range.key_mask.empty()) require(as(OnnxGraph::kBool, reshaped(range.key_mask, by_row)));
    if (!range.key_lengths.empty()) require(before(range.key_lengths));
    if (!range.key_starts.empty()) require(g_.node("Not", {before(range.key_starts)}));
    return all;
  }

  struct KeysAndValues {
    Value keys, values;  // [batch, key heads, length, head size]
  };

  // From the last columns of x[batch, length, width].
  KeysAndValues by_head(const Value& x, int64_t width, const Heads& heads) {
    const auto part = [&](int64_t end) {
      const Value own = columns(x, end - heads.key_width(), end);
      return permuted(reshaped(own, {0, 0, heads.keys, heads.size}), {0, 2, 1, 3});
    };
    return {part(width - heads.key_width()), part(width)};
  }
  // The reverse: [batch, length, keys | values].
  Value packed(const KeysAndValues& both) {
    const auto part = [&](const Value& x) {
      return reshaped(permuted(x, {0, 2, 1, 3}), {0, 0, -1});
    };
    return joined({part(both.keys), part(both.values)});
  }

  struct AttentionInputs {
    Value queries;
    KeysAndValues attended;
    Value relative_bias;
    KeyRange range;
  };

  // The scores are [batch, key heads, queries for each, length, keys].
  Value attention(const AttentionInputs& in, const AttentionOptions& options) {
    const Heads& heads = options.heads;
    const auto shared = [&](const Value& x) { return g_.node("Unsqueeze", {x, g_.integers({2})}); };
    const Value q = permuted(
        reshaped(columns(in.queries, 0, heads.query_width()), {0, 0, heads.keys, -1, heads.size}),
        {0, 2, 3, 1, 4});
    const Value k = permuted(shared(in.attended.keys), {0, 1, 2, 4, 3});
    const Value v = shared(in.attended.values);
    Value scores = g_.node("MatMul", {times(q, options.scale), k});
    if (!in.relative_bias.empty()) {
      const Value middle = g_.node("Div", {size(in.relative_bias, 0), g_.integer(2)});
      const Value row = add(distance(in.range), middle);
      scores =
          add(scores,
              permuted(reshaped(g_.node("Gather", {in.relative_bias, row}), {0, 0, heads.keys, -1}),
                       {2, 3, 0, 1}));
    }
    if (options.cap > 0)
      scores = times(g_.node("Tanh", {times(scores, 1 / options.cap)}), options.cap);
    const Value visible = seen(in.range, 5);
    if (!visible.empty()) scores = g_.node("Where", {visible, scores, g_.number(-1e30F)});
    Value weights = g_.node("Softmax", {scores});
    // In these cases a query may see no key.
    if (!in.range.key_starts.empty() || in.range.window > 0 ||
        (in.range.causal && !in.range.key_mask.empty()))
      weights = g_.node("Where", {visible, weights, g_.number(0)});
    return reshaped(permuted(g_.node("MatMul", {weights, v}), {0, 3, 1, 2, 4}), {0, 0, -1});
  }

  Value mix(const std::vector<Value>& sources, const Value& weights, int64_t width,
            int64_t outputs) {
    const Value matrix = permuted(reshaped(weights, {0, 0, -1, outputs}), {0, 1, 3, 2});
    return reshaped(g_.node("MatMul", {matrix, reshaped(joined(sources), {0, 0, -1, width})}),
                    {0, 0, -1});
  }

  Value sinkhorn(const Value& logits, int64_t size, int64_t rounds) {
    Value x = g_.node("Softmax", {reshaped(logits, {0, 0, size, size})});
    for (int64_t pass = 1; pass < 2 * rounds; ++pass) {
      x = g_.node("Div", {x, g_.node("ReduceSum", {x, g_.integers({-1 - pass % 2})})});
    }
    return reshaped(x, {0, 0, -1});
  }

  Value top_k_indices(const Value& scores, int64_t k) {
    return g_.node_outputs("TopK", {scores, g_.integers({k})}, {}, 2)[1];
  }

  Value top_k_mask(const Value& scores, int64_t k) {
    const Value best = top_k_indices(scores, k);
    const Value ones = g_.node("Expand", {g_.number(1), g_.node("Shape", {best})});
    return g_.node("ScatterElements", {zeros_like(scores), best, ones}, {{"axis", int64_t{-1}}});
  }

  // [rows, 2]: the batch and place of each token that chose this column.
  Value chosen_rows(const Value& chosen, int64_t column) {
    const Value marks = g_.node("Gather", {chosen, g_.integer(column)}, {{"axis", int64_t{2}}});
    return permuted(g_.node("NonZero", {marks}), {1, 0});
  }

  Value put_rows(const std::vector<Value>& parts, const Value& chosen, int64_t width) {
    const Value zeros =
        g_.node("Expand", {zeros_like(columns(chosen, 0, 1)), g_.integers({width})});
    Value total;
    for (int64_t i = 0; i < std::ssize(parts); ++i) {
      total = add(g_.node("ScatterND", {zeros, chosen_rows(chosen, i), parts[i]}), total);
    }
    return total;
  }

  Value reshaped(const Value& x, const Integers& shape) {
    return g_.node("Reshape", {x, g_.integers(shape)});
  }
  Value permuted(const Value& x, const Integers& order) {
    return g_.node("Transpose", {x}, {{"perm", order}});
  }
  Value joined(const std::vector<Value>& parts) {
    return g_.node("Concat", parts, {{"axis", int64_t{-1}}});
  }
  Value sliced(const Value& x, int64_t axis, int64_t begin, int64_t end) {
    return g_.node("Slice", {x, g_.integers({begin}), g_.integers({end}), g_.integers({axis})});
  }
  Value columns(const Value& x, int64_t begin, int64_t end) { return sliced(x, -1, begin, end); }
  Value vector_of(const std::vector<Value>& scalars) {
    std::vector<Value> parts;
    parts.reserve(scalars.size());
    for (const Value& scalar : scalars) parts.push_back(reshaped(scalar, {1}));
    return parts.empty() ? g_.integers({}) : joined(parts);
  }

 private:
  Value zeros_like(const Value& x) { return g_.node("ConstantOfShape", {g_.node("Shape", {x})}); }

  Value function_of(Activation kind, const Value& x) {
    if (kind == Activation::kRelu) return g_.node("Relu", {x});
    if (kind == Activation::kReluSquared) return times(g_.node("Relu", {x}), x);
    if (kind == Activation::kSwiGlu) return times(x, g_.node("Sigmoid", {x}));
    const Value curve =
        kind == Activation::kGelu || kind == Activation::kGeGluExact
            ? g_.node("Erf", {times(x, 1 / std::numbers::sqrt2_v<float>)})
            : g_.node("Tanh", {times(add(x, times(times(times(x, x), x), 0.044715F)),
                                     std::sqrt(2 / std::numbers::pi_v<float>))});
    return times(times(x, 0.5F), add(curve, g_.number(1)));
  }

  OnnxGraph& g_;
};

}  // namespace tapeformer
