#pragma once

// The differentiable operations. They take f32 or bf16, and an undefined Var for an absent input.
// Indices and masks are i32 Vars, which have no gradient.

#include <functional>
#include <vector>

#include "autograd/var.h"
#include "core/options.h"

namespace tapeformer {

// Arithmetic, with NumPy's broadcasting.
Var operator+(const Var& a, const Var& b);
Var operator-(const Var& a, const Var& b);
Var operator*(const Var& a, const Var& b);
Var operator/(const Var& a, const Var& b);
Var operator+(const Var& a, float b);
Var operator-(const Var& a, float b);
Var operator*(const Var& a, float b);
Var operator/(const Var& a, float b);
Var operator+(float a, const Var& b);
Var operator-(float a, const Var& b);
Var operator*(float a, const Var& b);
Var operator/(float a, const Var& b);
Var operator-(const Var& x);

Var exp(const Var& x);
Var log(const Var& x);
Var tanh(const Var& x);
Var soft_cap(const Var& x, float cap);  // cap tanh(x / cap), or x if cap is 0
Var sigmoid(const Var& x);
Var sqrt(const Var& x);
Var silu(const Var& x);  // x sigmoid(x)

// log(sigmoid(x)), in f32. It is finite for all finite x.
Var log_sigmoid(const Var& x);

// log(1 + exp(x)), in f32. It is a template so that a program's own `softplus` takes precedence.
template <typename = void>
Var softplus(const Var& x) {
  return -log_sigmoid(-x);
}

Var softmax(const Var& x);  // along the last axis
// log(softmax(x)), in f32. It is finite for all finite x.
Var log_softmax(const Var& x);

enum class Comparison { kLess, kLessOrEqual, kGreater, kGreaterOrEqual, kEqual, kNotEqual };
// A mask: i32, with 1 where the comparison holds and 0 elsewhere. The inputs broadcast, and are
// compared as f32.
Var compare(const Var& a, Comparison comparison, const Var& b);

// `a` where the condition is not 0, and `b` elsewhere. All three broadcast. The values that are not
// chosen may be infinite or NaN, and their gradient is 0.
Var where(const Var& condition, const Var& a, const Var& b);
// The larger or smaller of each pair, with broadcasting. At a tie, `a` gets the gradient.
Var maximum(const Var& a, const Var& b);
Var minimum(const Var& a, const Var& b);
// x, limited to [low, high]. Either limit may be infinite.
Var clamp(const Var& x, float low, float high);

// Over all elements, or over one axis, which is dropped.
Var sum(const Var& x);
Var sum(const Var& x, int axis);
Var mean(const Var& x);
Var mean(const Var& x, int axis);

// The running sums along an axis, in f32.
Var cumsum(const Var& x, int axis = -1);

// Picks elements along an axis, in f32: for axis 1 of 2, result[i, j] = x[i, indices[i, j]]. The
// i32 indices have the shape of x, except along that axis, and the result has theirs.
Var gather(const Var& x, const Tensor& indices, int axis = -1);

struct TopK {
  Var values, indices;  // f32 and i32 [..., k]
};
// The k largest values along the last axis, largest first. Ties go to the earlier index.
TopK top_k(const Var& x, int64_t k);

// These five take i32 too. A cast to i32 rounds towards zero, and has no gradient.
Var cast(const Var& x, DType dtype);
Var reshape(const Var& x, const Shape& shape);
Var transpose(const Var& x, int first_axis = -2, int second_axis = -1);
Var slice(const Var& x, int axis, int64_t begin, int64_t end);
Var concat(const std::vector<Var>& parts, int axis);

// [..., m, k] by [..., k, n], in f32. As in NumPy, the leading axes broadcast, and either side may
// be a vector of [k].
Var matmul(const Var& a, const Var& b);

// x[..., in] weight[out, in]' + bias[out], in the type that Precision sets.
Var linear(const Var& x, const Var& weight, const Var& bias = {});
// The same product, with the result in `dtype`.
Var linear(const Var& x, const Var& weight, const Var& bias, DType dtype);

// f32 [ids..., width]: scale * table[id], for each i32 id.
Var embedding(const Var& table, const Tensor& ids, float scale = 1);

// f(x + bias)
Var activation(Activation kind, const Var& x, const Var& bias = {});

// LayerNorm or RMSNorm over the last axis.
Var norm(const Var& x, const Var& gain, const Var& bias, const NormOptions& options = {});

struct SumAndNorm {
  Var sum, normalised;
};
// A residual add and the norm that follows it, in one pass. The sum is f32.
SumAndNorm add_norm(const Var& stream, const Var& branch, const Var& gain, const Var& bias,
                    const NormOptions& options = {});

// QK-norm on packed [..., queries | keys | values]. A gain of one head's size normalises each head
// apart, and a wider one all heads together. The values are unchanged.
Var query_key_norm(const Var& packed, const Heads& heads, const Var& query_gain,
                   const Var& key_gain, const NormOptions& options = {});

// Rotary positions on packed [batch, length, heads.packed_width()]. With no key heads, it also
// takes a plain [batch, length, heads.queries, heads.size].
Var rope(const Var& packed, const RopeOptions& options);

// softmax(scale Q K' + bias) V, as [batch, queries, heads.query_width()]. Q is the first columns of
// `queries` and [K | V] the last of `keys_values`, so self-attention passes one packed tensor
// twice. `relative_bias` is [2n + 1, heads]; row n + d serves a query d places after its key.
// A query that sees no key gives zeros.
Var attention(const Var& queries, const Var& keys_values, const AttentionOptions& options,
              const Var& relative_bias = {});

// Which keys each query sees, and how its scores are scaled, for the general `attention` below.
struct GeneralAttentionOptions {
  float scale = 1;      // of the scores; usually 1 / sqrt(head size)
  AttentionMask range;  // causal, a window, padding and so on
  // Optional, and it broadcasts to [batch, heads, queries, keys]. An i32 mask hides the keys where
  // it is 0. Any other is added to the scores, may have a gradient, and hides those at -infinity.
  Var mask;
  float cap = 0;  // a soft_cap on the scaled scores, before the mask
};

// softmax(scale Q K' + mask) V for each head, with
//   queries  [batch, queries, heads, size]
//   keys     [batch, keys, key heads, size], where `heads` is a multiple of `key heads`
//   values   [batch, keys, key heads, value size]
// The result is [batch, queries, heads, value size], in the type that Precision sets. A query that
// sees no key gives zeros. Without `options.mask`, and with values no wider than the keys, it runs
// the fused kernel above. Otherwise it holds all the scores in memory.
Var attention(const Var& queries, const Var& keys, const Var& values,
              const GeneralAttentionOptions& options);

// Zeroes a share of x[sequences, ...] and scales up the rest. `keys`, i32 [sequences, 2], holds
// each sequence's random seed, and `site` tells the layers apart. The mask depends on those alone.
Var dropout(const Var& x, float rate, const Tensor& keys, uint32_t site = 0);

// The loss of each row of logits[..., classes], in nats; 0 where the i32 target is kNoTarget.
Var cross_entropy(const Var& logits, const Tensor& targets, const LossOptions& options = {});

// An auxiliary loss: backward acts as if `weight` times this scalar had been added to the main one.
void add_loss(const Var& loss, float weight);

// Activation checkpointing: function(inputs), keeping none of its activations. It runs again during
// backward, so it must give the same results both times, and capture by value what may be gone by
// then.
std::vector<Var> recompute(const std::function<std::vector<Var>(const std::vector<Var>&)>& function,
                           std::vector<Var> inputs);

}  // namespace tapeformer
