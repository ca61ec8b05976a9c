#pragma once

#include "autograd/ops/attention_detail.h"
#include "nn/sublayers.h"

namespace tapeformer {

// The hook sites pattern, entropy and largest_score of the module `at`. The fused kernel stores
// none of them, so `detail_of(level)` computes them on the side, as far as a hook asks.
template <typename DetailOf>
void hook_attention(const Module& at, const Pass& pass, const DetailOf& detail_of) {
  std::optional<DetailLevel> level;
  if (pass.is_hooked(at, Site::kLargestScore)) level = DetailLevel::kLargestScores;
  if (pass.is_hooked(at, Site::kEntropy)) level = DetailLevel::kEntropies;
  if (pass.is_hooked(at, Site::kPattern)) level = DetailLevel::kProbabilities;
  if (!level) return;
  const kernel::AttentionDetail detail = detail_of(*level);
  pass.hook(at, Site::kPattern, Var(detail.probabilities));
  pass.hook(at, Site::kEntropy, Var(detail.entropies));
  pass.hook(at, Site::kLargestScore, Var(detail.largest_scores));
}

}  // namespace tapeformer
