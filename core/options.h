#pragma once

// The settings of the fused operations, which the ops and their kernels share.

#include <algorithm>
#include <cmath>
#include <compare>
#include <cstdint>
#include <numbers>

#include "core/tensor.h"

namespace tapeformer {

// The gated kinds read [gate | up] and give f(gate) * up, which is half as wide.
enum class Activation { kRelu, kGelu, kGeluTanh, kReluSquared, kSwiGlu, kGeGlu, kGeGluExact };

constexpr bool is_gated(Activation kind) {
  return kind == Activation::kSwiGlu || kind == Activation::kGeGlu ||
         kind == Activation::kGeGluExact;
}

// Dynamic Tanh stands in for a norm in a LayerNorm module. The norm ops take only the other two.
enum class NormKind { kLayerNorm, kRmsNorm, kDynamicTanh };

struct NormOptions {
  NormKind kind = NormKind::kLayerNorm;
  float epsilon = 1e-5F;
  float stream_scale = 1;     // add_norm normalises stream_scale * stream + branch
  DType dtype = DType::kF32;  // of the normalised output
};

// How the columns of a packed QKV projection, [queries | keys | values], divide into heads.
struct Heads {
  int64_t queries = 1;
  int64_t keys = 1;  // each key and value head serves queries / keys query heads
  int64_t size = 1;

  int64_t query_width() const { return queries * size; }
  int64_t key_width() const { return keys * size; }
  int64_t packed_width() const { return query_width() + 2 * key_width(); }
};

// Which keys a query attends to. They are always consecutive, so the kernel can skip the rest.
struct AttentionMask {
  bool causal = false;      // only the keys at or before the query ...
  Tensor prefix_lengths;    // ... or among this many leading ones. i32 [batch], optional
  Tensor key_lengths;       // the keys past this many are padding. i32 [batch], optional
  int64_t window = 0;       // only the keys fewer than this many places away; 0 for all
  int64_t first_query = 0;  // the position of the first query, where earlier keys are cached
  // The keys before this one are padding, as in a batch of prompts that is padded on the left. The
  // other fields still count from key 0. i32 [batch], optional
  Tensor key_starts;
};

struct AttentionOptions {
  Heads heads;
  float scale = 1;  // of the scores; usually 1 / sqrt(heads.size)
  AttentionMask mask;
  float cap = 0;  // unless 0, each score s, with its relative bias, becomes cap tanh(s / cap)
};

// Llama 3's way to a longer context. Frequencies that turn fewer than `low` times within the
// original context are divided by `factor`, those that turn more than `high` times stay as they
// are, and those between are blended.
struct RopeScaling {
  double factor = 1, low = 1, high = 4, original_context = 8192;

  double operator()(double frequency) const {
    const double turns = original_context * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
    return factor == 1 ? frequency : frequency * (kept + (1 - kept) / factor);
  }
};

// Rotates the pair (i, i + size / 2) of each query and key head by position * base^(-2i / size).
struct RopeOptions {
  Heads heads;
  double base = 10000;
  int64_t first_position = 0;
  RopeScaling scaling;
  // Each token's position, which may be negative. It takes the place of `first_position`.
  // i32 [batch, length], optional
  Tensor positions;
  // Only this share of the pairs turn, the first ones, with the frequencies of a head of that size.
  double fraction = 1;

  int64_t turning_pairs() const {
    return static_cast<int64_t>(fraction * static_cast<double>(heads.size)) / 2;
  }
  double frequency(int64_t pair) const {
    const int64_t pairs = turning_pairs();
    if (pair >= pairs) return 0;
    return scaling(std::pow(base, -static_cast<double>(pair) / static_cast<double>(pairs)));
  }
};

// A target that is not scored.
constexpr int32_t kNoTarget = -1;

struct LossOptions {
  float label_smoothing = 0;  // the share of the target that is spread over all classes
  float z_loss = 0;           // the weight of (log Z)^2, where Z is the softmax's denominator
};

}  // namespace tapeformer
