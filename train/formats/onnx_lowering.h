#pragma once

#include <cmath>
#include <map>
#include <numbers>

#include "autograd/ops/support.h"
#include "nn/config.h"
#include "train/formats/onnx_graph.h"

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

  // 0, 1, 2, ... along the second axis of x.
  Value places(const Value& x) {
    return g_.node(
        "Range",
        {g_.integer(0), g_.node("Gather", {g_.node("Shape", {x}), g_.integer(1)}), g_.integer(1)});
  }

  // x is [batch, length, width], and `mask` has 1 for each token that is not padding.
  Value pool(const Value& x, const Value& mask, Pooling kind) {
    if (kind == Pooling::kFirst)
      return g_.node("Gather", {x, g_.integer(0)}, {{"axis", int64_t{1}}});
    const auto floats = [&](const Value& v) {
      return g_.node("Cast", {v}, {{"to", OnnxGraph::kFloat}});
    };
    const Value lengths = g_.node("ReduceSum", {mask, g_.integers({1})});
    const Value weights = kind == Pooling::kMean
                              ? g_.node("Div", {floats(mask), floats(lengths)})
                              : floats(g_.node("Equal", {add(places(x), g_.integer(1)), lengths}));
    return reshaped(g_.node("MatMul", {reshaped(weights, {0, 1, -1}), x}), {0, -1});
  }

  Value linear(const Value& x, const Value& weight, const Value& bias) {
    return add(g_.node("MatMul", {x, permuted(weight, {1, 0})}), bias);
  }

  Value norm(const Value& x, const Value& gain, const Value& bias, const NormOptions& options) {
    if (options.kind == NormKind::kLayerNorm) {
      return add(g_.node("LayerNormalization", {x, gain}, {{"epsilon", options.epsilon}}), bias);
    }
    const Value mean_square = g_.node("ReduceMean", {times(x, x)}, {{"axes", Integers{-1}}});
    return add(
        times(g_.node("Div", {x, g_.node("Sqrt", {add(mean_square, g_.number(options.epsilon))})}),
              gain),
        bias);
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

  Value rope(const Value& x, const RopeOptions& options) {
    const Heads& heads = options.heads;
    const int64_t half = heads.size / 2;
    Value& frequencies = frequencies_[options.base];
    if (frequencies.empty()) {
      std::vector<float> values;
      values.reserve(half);
      for (int64_t i = 0; i < half; ++i) {
        values.push_back(static_cast<float>(options.frequency(i)));
      }
      frequencies = g_.weights(fmt::format("rope_{}", frequencies_.size()),
                               Tensor::from_floats({half}, values), true);
    }
    const Value angles =
        times(reshaped(g_.node("Cast", {places(x)}, {{"to", OnnxGraph::kFloat}}), {-1, 1, 1}),
              frequencies);
    const Value cosine = g_.node("Cos", {angles});
    const Value sine = g_.node("Sin", {angles});
    const int64_t rotated = heads.query_width() + heads.key_width();
    const Value by_head = reshaped(columns(x, 0, rotated), {0, 0, -1, heads.size});
    const Value a = columns(by_head, 0, half);
    const Value b = columns(by_head, half, heads.size);
    const Value turned = joined({g_.node("Sub", {times(a, cosine), times(b, sine)}),
                                 add(times(a, sine), times(b, cosine))});
    return joined({reshaped(turned, {0, 0, -1}), columns(x, rotated, heads.packed_width())});
  }

  struct AttentionInputs {
    Value queries, keys_values, relative_bias, key_mask, prefix_lengths;
    int64_t width, reach;  // of keys_values, and of the bias
  };

  // The scores are [batch, key heads, queries for each, length, keys].
  Value attention(const AttentionInputs& in, const AttentionOptions& options) {
    const Heads& heads = options.heads;
    const auto split = [&](const Value& x, int64_t begin, int64_t width, const Integers& order) {
      return permuted(
          reshaped(columns(x, begin, begin + width), {0, 0, heads.keys, -1, heads.size}), order);
    };
    const Value q = split(in.queries, 0, heads.query_width(), {0, 2, 3, 1, 4});
    const Value k =
        split(in.keys_values, in.width - 2 * heads.key_width(), heads.key_width(), {0, 2, 3, 4, 1});
    const Value v =
        split(in.keys_values, in.width - heads.key_width(), heads.key_width(), {0, 2, 3, 1, 4});
    Value scores = g_.node("MatMul", {times(q, options.scale), k});
    const auto distance = [&] {
      return g_.node("Sub", {reshaped(places(in.queries), {-1, 1}), places(in.keys_values)});
    };
    if (!in.relative_bias.empty()) {
      // The table was recorded out to where the buckets stop changing.
      const Value row =
          add(g_.node("Clip", {distance(), g_.integer(-in.reach), g_.integer(in.reach)}),
              g_.integer(in.reach));
      scores =
          add(scores,
              permuted(reshaped(g_.node("Gather", {in.relative_bias, row}), {0, 0, heads.keys, -1}),
                       {2, 3, 0, 1}));
    }
    const auto keep = [&](const Value& seen) {
      scores = g_.node("Where", {seen, scores, g_.number(-1e30F)});
    };
    if (options.mask.causal) {
      const Value earlier = g_.node("GreaterOrEqual", {distance(), g_.integer(0)});
      keep(in.prefix_lengths.empty()
               ? earlier
               : g_.node("Or", {earlier,
                                g_.node("Less", {places(in.keys_values),
                                                 reshaped(in.prefix_lengths, {-1, 1, 1, 1, 1})})}));
    }
    if (options.mask.window > 0)
      keep(g_.node("Less", {g_.node("Abs", {distance()}), g_.integer(options.mask.window)}));
    if (!in.key_mask.empty())
      keep(g_.node("Cast", {reshaped(in.key_mask, {0, 1, 1, 1, -1})}, {{"to", OnnxGraph::kBool}}));
    return reshaped(permuted(g_.node("MatMul", {g_.node("Softmax", {scores}), v}), {0, 3, 1, 2, 4}),
                    {0, 0, -1});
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

  Value top_k(const Value& scores, int64_t k) {
    const Value best = g_.node("TopK", {scores, g_.integers({k})}, {}, 1);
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
  Value slice(const Value& x, int64_t axis, int64_t begin, int64_t end) {
    return g_.node("Slice", {x, g_.integers({begin}), g_.integers({end}), g_.integers({axis})});
  }

 private:
  Value columns(const Value& x, int64_t begin, int64_t end) { return slice(x, -1, begin, end); }
  Value zeros_like(const Value& x) { return g_.node("ConstantOfShape", {g_.node("Shape", {x})}); }

  Value function_of(Activation kind, const Value& x) {
    if (kind == Activation::kRelu) return g_.node("Relu", {x});
    if (kind == Activation::kReluSquared) return times(g_.node("Relu", {x}), x);
    if (kind == Activation::kSwiGlu) return times(x, g_.node("Sigmoid", {x}));
    const Value curve =
        kind == Activation::kGelu
            ? g_.node("Erf", {times(x, 1 / std::numbers::sqrt2_v<float>)})
            : g_.node("Tanh", {times(add(x, times(times(times(x, x), x), 0.044715F)),
                                     std::sqrt(2 / std::numbers::pi_v<float>))});
    return times(times(x, 0.5F), add(curve, g_.number(1)));
  }

  OnnxGraph& g_;
  std::map<double, Value> frequencies_;
};

}  // namespace tapeformer
