#include "nn/token_mixing.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "autograd/ops/support.h"
#include "core/check.h"
#include "nn/attention_sites.h"

namespace tapeformer {
namespace {

// Counts of tokens in each row, as counts of keys that have `extra` more at their start.
Tensor shifted(const Tensor& counts, int64_t extra) {
  if (!counts || extra == 0) return counts;
  std::vector<int32_t> moved;
  for (const int32_t count : counts.ints())
    moved.push_back(static_cast<int32_t>(std::max<int64_t>(0, count + extra)));
  return Tensor::from_ints(counts.shape(), moved);
}

// The model's mask, for keys that end where the queries do. There may be more keys than tokens, as
// with learned ones in front, or fewer, as when old ones are dropped.
AttentionMask range_for(const AttentionMask& model, const Shape& queries, const Shape& keys,
                        const AttendOptions& options) {
  AttentionMask range{.causal = options.causal.value_or(model.causal), .window = options.window};
  const int64_t earlier = keys[1] - queries[1];
  check(earlier >= 0 || !range.causal,
        "attention: under a causal mask, each of the {} queries needs a key of its own, but there "
        "are {} keys",
        queries[1], keys[1]);
  if (earlier < 0) return range;
  range.first_query = earlier;
  const auto for_keys = [&](const Tensor& counts) {
    // A block may have folded its chunks or heads into the batch. Its rows are then not the
    // model's.
    return counts.elements() == queries[0] ? shifted(counts, earlier - model.first_query)
                                           : Tensor();
  };
  if (!options.causal) range.prefix_lengths = for_keys(model.prefix_lengths);
  range.key_lengths = for_keys(model.key_lengths);
  range.key_starts = for_keys(model.key_starts);
  return range;
}

// The masks and the positions are computed with ops, so that an export to ONNX can follow them.

// f32 [batch, 1, count]: first, first + 1, ... in each row.
Var columns_from(int64_t first, int64_t batch, int64_t count) {
  std::vector<float> columns(count);
  std::iota(columns.begin(), columns.end(), static_cast<float>(first));
  return Var(Tensor::zeros({batch, 1, 1})) + Var(Tensor::from_floats({count}, columns));
}

// Whether each column comes before its row's count, as f32.
Var is_before(const Var& columns, const Tensor& counts) {
  const Var limits = reshape(Var(counts), {counts.elements(), 1, 1});
  return cast(compare(columns, Comparison::kLess, limits), DType::kF32);
}

Var is_not_padding(const Var& columns, const AttentionMask& mask) {
  const Var kept = mask.key_lengths ? is_before(columns, mask.key_lengths) : columns * 0 + 1;
  return mask.key_starts ? kept * (1 - is_before(columns, mask.key_starts)) : kept;
}

}  // namespace

Var token_positions(const Pass& pass, int64_t batch, int64_t length) {
  if (pass.positions) return Var(pass.positions);
  const Var columns = columns_from(pass.mask.first_query, batch, length);
  return cast(reshape(columns, {batch, length}), DType::kI32);
}

Var token_mask(const Pass& pass, int64_t batch, int64_t length) {
  return transpose(is_not_padding(columns_from(pass.mask.first_query, batch, length), pass.mask));
}

Var attention_mask(const Pass& pass, int64_t batch, int64_t length) {
  const AttentionMask& mask = pass.mask;
  const Var keys = columns_from(0, batch, mask.first_query + length);
  const Var queries = transpose(columns_from(mask.first_query, batch, length));
  Var seen = mask.causal ? 1 - cast(compare(queries, Comparison::kLess, keys), DType::kF32)
                         : queries * 0 + 1;
  if (mask.prefix_lengths) seen = maximum(seen, is_before(keys, mask.prefix_lengths));
  return cast(seen * is_not_padding(keys, mask), DType::kI32);
}

Var Cache::operator()(const Var& x, const Pass& pass) const {
  const Shape& shape = x.shape();
  check(shape.rank() >= 2, "{}: a cache stores [batch, length, ...], not {}", name(), shape);
  if (pass.cache == nullptr) return x;
  const Tensor& padding = pass.mask.key_starts;
  if (!padding || std::ranges::max(padding.ints()) <= pass.mask.first_query)
    return Var(pass.cache->extend(name(), x.value()));
  const Var kept = where(token_mask(pass, shape[0], shape[1]),
                         reshape(x, {shape[0], shape[1], shape.elements() / (shape[0] * shape[1])}),
                         Var(Tensor::zeros({})));
  Var all(pass.cache->extend(name(), kept.value().to(x.value().dtype()).reshaped(shape)));
  Recorder::notify({"cache", {x}, CacheAttributes{name(), all.shape()[1], true}}, {all});
  return all;
}

Rope::Rope(const ModelConfig& config, const BlockOptions& block) {
  if (config.positions == Positions::kRope) options_ = config.rope_options(block.layer);
}

Var Rope::operator()(const Var& x, const Pass& pass) const {
  const Shape& shape = x.shape();
  check(shape.rank() == 4, "Rope: expected [batch, length, heads, size], but got {}", shape);
  if (!options_) return x;
  return rope(x, {{shape[2], 0, shape[3]},
                  options_->base,
                  pass.mask.first_query,
                  options_->scaling,
                  pass.positions,
                  options_->fraction});
}

Var attend(const Module& at, const Var& queries, const Var& keys, const Var& values,
           const Pass& pass, const AttendOptions& options) {
  const Shape &q = queries.shape(), &k = keys.shape();
  check(q.rank() == 4 && k.rank() == 4,
        "attention: needs [batch, length, heads, head size], but got {} and {}", q, k);
  const GeneralAttentionOptions general{
      options.scale.value_or(1 / std::sqrt(static_cast<float>(q[3]))),
      range_for(pass.mask, q, k, options), options.mask, options.cap};
  Var mixed = attention(queries, keys, values, general);
  hook_attention(at, pass, [&](DetailLevel level) {
    return attention_detail(queries, keys, values, general, level);
  });
  return mixed;
}

}  // namespace tapeformer
