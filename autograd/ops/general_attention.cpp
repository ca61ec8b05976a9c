// Attention on separate queries, keys and values, with any mask. What the fused kernel can do goes
// to it, and the rest is built from other ops.

#include <algorithm>
#include <cmath>
#include <limits>

#include "autograd/ops/attention_detail.h"
#include "autograd/ops/support.h"

namespace tapeformer {
namespace {

// [batch, heads, queries, keys]
Shape shape_of_scores(const Var& queries, const Var& keys) {
  return {queries.shape()[0], queries.shape()[2], queries.shape()[1], keys.shape()[1]};
}

void check_general_attention(const Var& queries, const Var& keys, const Var& values,
                             const GeneralAttentionOptions& options) {
  for (const Var& input : {queries, keys, values}) check_real("attention", input);
  const Shape &q = queries.shape(), &k = keys.shape(), &v = values.shape();
  check(q.rank() == 4 && k.rank() == 4 && v.rank() == 4 && q[0] == k[0] && q[3] == k[3] &&
            k.with(3, 0) == v.with(3, 0),
        "attention: needs [batch, length, heads, head size], with one head size for queries and "
        "keys, and as many values as keys. It got {}, {} and {}",
        q, k, v);
  check_heads("attention", {q[2], k[2], q[3]});
  check_mask(options.range, q[0]);
  check_cap(options.cap);
  const Shape scores = shape_of_scores(queries, keys);
  const Shape& mask = options.mask.shape();
  for (int axis = -mask.rank(); axis < 0; ++axis) {
    check(
        mask.rank() <= 4 && (mask[axis] == 1 || mask[axis] == scores[axis]),
        "attention: a mask of {} does not broadcast to [batch, heads, queries, keys], which is {}",
        mask, scores);
  }
}

bool suits_fused_kernel(const Var& keys, const Var& values,
                        const GeneralAttentionOptions& options) {
  return !options.mask && values.shape()[3] <= keys.shape()[3];
}

struct FusedInputs {
  Var queries, keys_values;
  AttentionOptions options;
};

// The kernel takes the heads side by side, and values as wide as the keys. Narrower ones are filled
// up with any numbers at hand, since the columns that those give are dropped.
FusedInputs fused_inputs(const Var& queries, const Var& keys, const Var& values,
                         const GeneralAttentionOptions& options) {
  const auto packed = [](const Var& x) {
    const Shape& shape = x.shape();
    return reshape(cast(x, Precision::operands()), {shape[0], shape[1], shape[2] * shape[3]});
  };
  const int64_t size = keys.shape()[3], missing = size - values.shape()[3];
  const Var wide = missing == 0 ? values : concat({values, slice(keys, 3, 0, missing)}, 3);
  return {packed(queries),
          concat({packed(keys), packed(wide)}, -1),
          {{queries.shape()[2], keys.shape()[2], size}, options.scale, options.range, options.cap}};
}

// [batch or 1, 1, queries, keys]: 0 for the keys in each query's range, and -infinity elsewhere.
Var bias_of_range(const AttentionMask& range, const Var& queries, const Var& keys) {
  const bool by_row = range.key_lengths || range.prefix_lengths || range.key_starts;
  if (!by_row && !range.causal && range.window == 0) return {};
  const Shape shape = {by_row ? queries.shape()[0] : 1, 1, queries.shape()[1], keys.shape()[1]};
  const Tensor bias = Tensor::full(shape, -INFINITY);
  const std::span<float> cells = bias.mutable_floats();
  for (int64_t row = 0; row < shape[0] * shape[2]; ++row) {
    const auto of_sequence = [&](const Tensor& counts, int64_t otherwise) -> int64_t {
      return counts ? counts.ints()[row / shape[2]] : otherwise;
    };
    const int64_t position = range.first_query + row % shape[2];
    int64_t begin = std::max<int64_t>(0, of_sequence(range.key_starts, 0));
    int64_t end = std::min(shape[3], of_sequence(range.key_lengths, shape[3]));
    if (range.causal)
      end = std::min(end, std::max(position + 1, of_sequence(range.prefix_lengths, 0)));
    if (const int64_t window = std::min(range.window, position + shape[3]); window > 0) {
      begin = std::max(begin, position - window + 1);
      end = std::min(end, position + window);
    }
    for (int64_t key = begin; key < end; ++key) cells[row * shape[3] + key] = 0;
  }
  return apply_op({"attention_range", {Var(queries.value()), Var(keys.value())}, range}, bias, {});
}

// All that is added to the scores, or nothing.
Var total_bias(const Var& queries, const Var& keys, const GeneralAttentionOptions& options) {
  Var range = bias_of_range(options.range, queries, keys);
  if (!options.mask) return range;
  const Var mask = options.mask.shape().rank() == 0 ? reshape(options.mask, {1}) : options.mask;
  if (mask.value().dtype() == DType::kI32)
    return where(mask, range ? range : scalar(0), scalar(-INFINITY));
  return range ? mask + range : mask;
}

// [batch, length, heads, size] as [batch, heads, length, size], and back.
Var swap_heads_and_length(const Var& x) { return transpose(x, 1, 2); }

// x[batch, heads, queries, k] by y[batch, key heads, k, n]. The query heads that share a key head
// count as more rows, so no key is copied.
Var grouped_product(const Var& x, const Var& y) {
  const Shape& shape = x.shape();
  const int64_t groups = y.shape()[1];
  const Var product =
      matmul(reshape(x, {shape[0], groups, shape[1] / groups * shape[2], shape[3]}), y);
  return reshape(product, shape.with(3, y.shape()[3]));
}

struct Weighing {
  Var scores, probabilities;  // [batch, heads, queries, keys]
};

Weighing weigh(const Var& queries, const Var& keys, const GeneralAttentionOptions& options) {
  const Var scores = soft_cap(grouped_product(swap_heads_and_length(queries * options.scale),
                                              transpose(swap_heads_and_length(keys))),
                              options.cap);
  const Var bias = total_bias(queries, keys, options);
  if (!bias) return {scores, softmax(scores)};
  // The softmax of a row that is all -infinity is NaN. So a query that sees no key gets no bias,
  // and its probabilities are then set to 0.
  const Var seen = cast(compare(bias, Comparison::kNotEqual, scalar(-INFINITY)), DType::kF32);
  const Var sees_any = clamp(reshape(sum(seen, -1), bias.shape().with(-1, 1)), -INFINITY, 1);
  const Var biased = scores + where(sees_any, bias, scalar(0));
  return {biased, softmax(biased) * sees_any};
}

}  // namespace

Var attention(const Var& queries, const Var& keys, const Var& values,
              const GeneralAttentionOptions& options) {
  check_general_attention(queries, keys, values, options);
  if (!suits_fused_kernel(keys, values, options)) {
    const Var mixed =
        grouped_product(weigh(queries, keys, options).probabilities, swap_heads_and_length(values));
    return cast(swap_heads_and_length(mixed), Precision::operands());
  }
  const FusedInputs in = fused_inputs(queries, keys, values, options);
  const Var mixed = reshape(attention(in.queries, in.keys_values, in.options), queries.shape());
  return values.shape() == keys.shape() ? mixed : slice(mixed, 3, 0, values.shape()[3]);
}

kernel::AttentionDetail attention_detail(const Var& queries, const Var& keys, const Var& values,
                                         const GeneralAttentionOptions& options,
                                         DetailLevel level) {
  check_general_attention(queries, keys, values, options);
  const NoTape no_tape;
  if (suits_fused_kernel(keys, values, options)) {
    const FusedInputs in = fused_inputs(queries, keys, values, options);
    return attention_detail(in.queries, in.keys_values, in.options, {}, level);
  }
  const auto [scores, p] = weigh(queries, keys, options);
  const Var entropies = -sum(where(p, p * log(p), scalar(0)), -1);
  const Var seen_scores = where(p, scores, scalar(std::numeric_limits<float>::lowest()));
  return {top_k(seen_scores, 1).values.value().reshaped(entropies.shape()), entropies.value(),
          level == DetailLevel::kProbabilities ? p.value() : Tensor()};
}

}  // namespace tapeformer
