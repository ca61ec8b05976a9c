// Attention, and the rotary positions that go before it.

#include "autograd/gradient_slot.h"
#include "autograd/ops/attention_detail.h"
#include "autograd/ops/support.h"

namespace tapeformer {
namespace {

void check_attention(const Var& queries, const Var& keys_values, const AttentionOptions& options,
                     const Var& relative_bias) {
  check_real("attention", queries);
  check_real("attention", keys_values);
  const Heads& heads = options.heads;
  const AttentionMask& mask = options.mask;
  check_heads("attention", heads);
  const Shape& q = queries.shape();
  const Shape& kv = keys_values.shape();
  check(q.rank() == 3 && kv.rank() == 3 && q[0] == kv[0] && q[2] >= heads.query_width() &&
            kv[2] >= 2 * heads.key_width(),
        "attention: queries of {} and keys and values of {}. It needs [batch, length, width], "
        "with at least {} and {} columns",
        q, kv, heads.query_width(), 2 * heads.key_width());
  check_mask(mask, q[0]);
  check_cap(options.cap);
  if (!relative_bias) return;
  const int64_t reach = std::max(mask.first_query + q[1], mask.causal ? 0 : kv[1]) - 1;
  const Shape& table = relative_bias.shape();
  check(relative_bias.value().dtype() == DType::kF32 && table.rank() == 2 && table[0] % 2 == 1 &&
            table[0] / 2 >= reach && table[1] == heads.queries,
        "attention: a relative bias of {}. It needs f32 [2n + 1, {}] with n at least {}", table,
        heads.queries, reach);
}

void attention_backward(const kernel::Attention& call, bool packed, const Gradients& g) {
  const Heads& heads = call.options.heads;
  // The kernel writes only the columns and keys that it read, and needs somewhere to write them.
  const AttentionMask& mask = call.options.mask;
  const bool all_keys =
      !mask.causal || mask.first_query + call.queries.shape()[1] >= call.keys_values.shape()[1];
  const auto destination = [&](size_t input, const Tensor& value, int64_t columns_read) {
    if (!g.wanted(input)) return Destination{empty_like(value)};
    return value.columns() == columns_read && all_keys ? g.input(input) : zeroed(g.input(input));
  };
  kernel::AttentionGradients out{.output = g.output()};
  out.queries = destination(0, call.queries, packed ? heads.packed_width() : heads.query_width());
  out.keys_values = packed ? out.queries : destination(1, call.keys_values, 2 * heads.key_width());
  const int64_t batch = call.queries.shape()[0];
  const int64_t biases = call.relative_bias.elements();
  if (call.relative_bias) out.relative_bias = Tensor::empty({batch, biases});
  kernels().attention_backward(call, out);
  if (const Destination dbias = g.input(2)) {
    kernels().sum({.x = out.relative_bias, .count = batch, .inner = biases, .out = dbias});
  }
}

}  // namespace

void check_heads(std::string_view op, const Heads& heads) {
  check(heads.size > 0 && heads.keys > 0 && heads.queries > 0 && heads.queries % heads.keys == 0,
        "{}: {} query heads of size {} cannot share {} key heads evenly", op, heads.queries,
        heads.size, heads.keys);
}

void check_mask(const AttentionMask& mask, int64_t batch) {
  check(mask.first_query >= 0 && mask.window >= 0,
        "attention: the window and the first query's position cannot be negative");
  for (const Tensor& counts : {mask.key_lengths, mask.prefix_lengths, mask.key_starts}) {
    check(!counts || (counts.dtype() == DType::kI32 && counts.shape() == Shape{batch}),
          "attention: key and prefix lengths, and key starts, must be i32 [{}]", batch);
  }
}

void check_cap(float cap) {
  check(cap >= 0 && std::isfinite(cap), "attention: the cap must be positive or 0, not {}", cap);
}

Var attention(const Var& queries, const Var& keys_values, const AttentionOptions& options,
              const Var& relative_bias) {
  check_attention(queries, keys_values, options, relative_bias);
  const Shape& shape = queries.shape();
  const bool packed =
      shape == keys_values.shape() && GradientSlot::of(queries) == GradientSlot::of(keys_values);
  check(!packed || !queries.needs_gradient() || shape[2] >= options.heads.packed_width(),
        "attention: one tensor of {} is too narrow to hold queries, keys and values", shape);
  const kernel::Attention call{
      .options = options,
      .queries = queries.value(),
      .keys_values = keys_values.value(),
      .relative_bias = relative_bias.value(),
      .output = Tensor::empty(shape.with(2, options.heads.query_width()), queries.value().dtype()),
      .log_sums = Tensor::empty({shape[0], options.heads.queries, shape[1]}),
      .int16 = Precision::current() == DType::kInt16};
  kernels().attention(call, {});
  return apply_op({"attention", {queries, keys_values, relative_bias}, options}, call.output,
                  [call, packed](const Gradients& g) { attention_backward(call, packed, g); });
}

kernel::AttentionDetail attention_detail(const Var& queries, const Var& keys_values,
                                         const AttentionOptions& options, const Var& relative_bias,
                                         DetailLevel level) {
  const Shape rows = {queries.shape()[0], options.heads.queries, queries.shape()[1]};
  kernel::AttentionDetail detail{Tensor::empty(rows)};
  if (level >= DetailLevel::kEntropies) detail.entropies = Tensor::empty(rows);
  if (level == DetailLevel::kProbabilities) {
    detail.probabilities = Tensor::zeros({rows[0], rows[1], rows[2], keys_values.shape()[1]});
  }
  const Tensor output = Tensor::empty(queries.shape().with(2, options.heads.query_width()));
  const Tensor log_sums = Tensor::empty(rows);
  kernels().attention(
      {options, queries.value(), keys_values.value(), relative_bias.value(), output, log_sums},
      detail);
  return detail;
}

Var rope(const Var& packed, const RopeOptions& options) {
  check_real("rope", packed);
  const Heads& heads = options.heads;
  const Shape& shape = packed.shape();
  check_heads("rope", {heads.queries, heads.keys == 0 ? 1 : heads.keys, heads.size});
  check(heads.size % 2 == 0, "rope: it rotates pairs, so the head size cannot be {}", heads.size);
  const bool plain =
      heads.keys == 0 && shape.rank() == 4 && shape[2] == heads.queries && shape[3] == heads.size;
  check(plain || (shape.rank() == 3 && shape[2] == heads.packed_width()),
        "rope: these heads need [batch, length, {}], not {}", heads.packed_width(), shape);
  const Tensor& positions = options.positions;
  check(!positions ||
            (positions.dtype() == DType::kI32 && positions.shape() == Shape{shape[0], shape[1]}),
        "rope: the positions must be i32 [{}, {}], not {} {}", shape[0], shape[1],
        name_of(positions.dtype()), positions.shape());
  check(options.first_position >= 0, "rope: the first position cannot be negative");
  const Tensor y = empty_like(packed.value());
  const Shape rows = {shape[0], shape[1], heads.packed_width()};
  kernels().rope({options, packed.value().reshaped(rows), false, {y}});
  return apply_op({"rope", {packed}, options}, y, [options, rows](const Gradients& g) {
    const Tensor dx = reuse_or_allocate(g.output(), g.output().shape(), g.output().dtype());
    kernels().rope({options, g.output().reshaped(rows), true, {dx}});
    g.add(0, dx);
  });
}

}  // namespace tapeformer
