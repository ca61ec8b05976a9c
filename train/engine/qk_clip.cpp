#include "train/engine/qk_clip.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"

namespace tapeformer {
namespace {

// The rows of a Linear that give an attention's queries, or its keys.
struct HeadRows {
  Parameter weight, bias;
  int64_t first = 0;

  void scale(int64_t head, int64_t size, float factor) const {
    for (const Parameter& parameter : {weight, bias}) {
      if (!parameter) continue;
      const int64_t row = parameter.spec().shape.elements() / parameter.spec().shape[0];
      const std::span<float> all = parameter.var().value().mutable_floats();
      for (float& value : all.subspan((first + head * size) * row, size * row)) value *= factor;
    }
  }
};

// Those of the queries and the keys. Attention declares Q, K and V as the parts of one matrix, or
// across, K and V as the parts of a second.
std::pair<HeadRows, HeadRows> queries_and_keys(const Transformer& model, const std::string& name) {
  const auto rows_of = [&](const char* linear, int64_t first) {
    const std::string stem = name + "." + linear;
    return HeadRows{model.parameters().find(stem + ".weight"),
                    model.parameters().find(stem + ".bias"), first};
  };
  const bool across = static_cast<bool>(rows_of("key_value", 0).weight);
  const HeadRows queries = rows_of(across ? "query" : "qkv", 0);
  const HeadRows keys =
      across ? rows_of("key_value", 0) : rows_of("qkv", model.config().head_layout().query_width());
  if (!queries.weight || keys.weight.spec().parts.size() != (across ? 2 : 3)) {
    refuse(
        "optimizer.qk_clip cannot tell which weights give the queries and keys of {}, which is not "
        "the standard Attention. Set it to 0",
        name);
  }
  for (const Parameter& parameter : {queries.weight, queries.bias, keys.weight, keys.bias}) {
    if (!parameter || !parameter.frozen()) continue;
    refuse("optimizer.qk_clip must change {}, which train.freeze or LoRA holds fixed. Set it to 0",
           parameter.spec().name);
  }
  return {queries, keys};
}

}  // namespace

QkClip::QkClip(const Transformer& model, double limit, const Hooks* others)
    : model_(model), limit_(limit), hooks_(others != nullptr ? *others : Hooks()) {
  hooks_.read(Site::kLargestScore, std::bind_front(&QkClip::note, this));
}

// The scores are [batch, heads, queries], of which the padding does not count.
void QkClip::note(const Site& site, const Var& scores) {
  const Shape& shape = scores.shape();
  std::vector<float>& largest = largest_[std::string(site.module)];
  largest.resize(shape[1]);
  const std::span<const float> values = scores.value().floats();
  const bool padded = site.lengths && site.lengths.elements() == shape[0];
  for (int64_t row = 0; row < shape[0] * shape[1]; ++row) {
    const int64_t length = padded ? site.lengths.ints()[row / shape[1]] : shape[2];
    for (const float score : values.subspan(row * shape[2], std::min(length, shape[2])))
      largest[row % shape[1]] = std::max(largest[row % shape[1]], score);
  }
}

void QkClip::gather(const Ranks& ranks) {
  if (largest_.empty()) {
    refuse("optimizer.qk_clip finds no attention in the block '{}'. Set it to 0",
           model_.config().block);
  }
  for (auto& [name, largest] : largest_) {
    queries_and_keys(model_, name);
    const size_t heads = largest.size();
    std::vector<float> by_rank(ranks.count * heads);
    std::ranges::copy(largest, &by_rank[ranks.index * heads]);
    ranks.sum(by_rank);
    for (size_t i = 0; i < by_rank.size(); ++i)
      largest[i % heads] = std::max(largest[i % heads], by_rank[i]);
  }
}

void QkClip::shrink_weights() const {
  const Heads heads = model_.config().head_layout();
  for (const auto& [name, largest] : largest_) {
    const auto [queries, keys] = queries_and_keys(model_, name);
    for (int64_t head = 0; head < heads.queries; ++head) {
      if (largest[head] <= limit_) continue;
      const auto factor = static_cast<float>(limit_ / largest[head]);
      // Keys that other heads share must stay, so there the queries take the whole factor.
      const bool shared = heads.keys < heads.queries;
      queries.scale(head, heads.size, shared ? factor : std::sqrt(factor));
      if (!shared) keys.scale(head, heads.size, std::sqrt(factor));
    }
  }
}

}  // namespace tapeformer
