#include "nn/token_mixing.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "autograd/ops/attention_detail.h"
#include "core/check.h"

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

}  // namespace

Tensor token_positions(const Pass& pass, int64_t batch, int64_t length) {
  if (pass.positions) return pass.positions;
  std::vector<int32_t> places(batch * length);
  for (int64_t i = 0; i < batch * length; ++i)
    places[i] = static_cast<int32_t>(pass.mask.first_query + i % length);
  return Tensor::from_ints({batch, length}, places);
}

Tensor token_mask(const Pass& pass, int64_t batch, int64_t length) {
  const AttentionMask& mask = pass.mask;
  for (const Tensor& counts : {mask.key_starts, mask.key_lengths})
    check(!counts || counts.elements() == batch, "the model's batch has {} rows, and not {}",
          counts.elements(), batch);
  std::vector<float> marks;
  for (int64_t row = 0; row < batch; ++row) {
    const int64_t begin = mask.key_starts ? mask.key_starts.ints()[row] : 0;
    const int64_t end = mask.key_lengths ? mask.key_lengths.ints()[row] : INT64_MAX;
    for (int64_t i = mask.first_query; i < mask.first_query + length; ++i)
      marks.push_back(i >= begin && i < end ? 1 : 0);
  }
  return Tensor::from_floats({batch, length, 1}, marks);
}

// With equal scores, a query attends to exactly the keys that it may see.
Tensor attention_mask(const Pass& pass, int64_t batch, int64_t length) {
  const int64_t all = pass.mask.first_query + length;
  const Var queries(Tensor::zeros({batch, length, 1, 8})), keys(Tensor::zeros({batch, all, 1, 8}));
  std::vector<float> marks =
      attention_detail(queries, keys, keys, {.range = pass.mask}, true).probabilities.to_vector();
  for (float& mark : marks) mark = mark > 0 ? 1 : 0;
  return Tensor::from_floats({batch, length, all}, marks);
}

Var Cache::operator()(const Var& x, const Pass& pass) const {
  const Shape& shape = x.shape();
  check(shape.rank() >= 2, "{}: a cache stores [batch, length, ...], not {}", name(), shape);
  if (pass.cache == nullptr) return x;
  const Tensor& padding = pass.mask.key_starts;
  if (!padding || std::ranges::max(padding.ints()) <= pass.mask.first_query)
    return Var(pass.cache->extend(name(), x.value()));
  const Var kept = where(Var(token_mask(pass, shape[0], shape[1])),
                         reshape(x, {shape[0], shape[1], shape.elements() / (shape[0] * shape[1])}),
                         Var(Tensor::zeros({})));
  return Var(pass.cache->extend(name(), kept.value().to(x.value().dtype()).reshaped(shape)));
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
                  pass.positions});
}

Var attend(const Module& at, const Var& queries, const Var& keys, const Var& values,
           const Pass& pass, const AttendOptions& options) {
  const Shape &q = queries.shape(), &k = keys.shape();
  check(q.rank() == 4 && k.rank() == 4,
        "attention: needs [batch, length, heads, head size], but got {} and {}", q, k);
  const GeneralAttentionOptions general{
      options.scale.value_or(1 / std::sqrt(static_cast<float>(q[3]))),
      range_for(pass.mask, q, k, options), options.mask};
  Var mixed = attention(queries, keys, values, general);
  const bool pattern = pass.is_hooked(at, Site::kPattern);
  if (pattern || pass.is_hooked(at, Site::kEntropy) || pass.is_hooked(at, Site::kLargestScore)) {
    const auto detail = attention_detail(queries, keys, values, general, pattern);
    pass.hook(at, Site::kPattern, Var(detail.probabilities));
    pass.hook(at, Site::kEntropy, Var(detail.entropies));
    pass.hook(at, Site::kLargestScore, Var(detail.largest_scores));
  }
  return mixed;
}

}  // namespace tapeformer
