#pragma once

// The one interface between the ops and a device. Calls are coarse, take tensors that the caller
// has checked and allocated, and know nothing of the tape. An undefined tensor is absent. A tensor
// may be f32 or bf16 unless its comment names a type; arithmetic is always f32.

#include <array>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "core/options.h"
#include "core/tensor.h"

namespace tapeformer {
namespace kernel {

using Strides = std::array<int64_t, Shape::kMaxRank>;

// Elements of a tensor reached by steps along each axis. A step of 0 repeats them.
struct Strided {
  Tensor tensor;
  Strides strides{};
  int64_t offset = 0;
};

// out[batch, m, n] = a[batch, m, k] b[batch, k, n] + bias[n]. A transposed operand is stored with
// its last two axes swapped. Both operands have the same type.
struct Matmul {
  Tensor a, b;
  int64_t batch = 1, m = 0, n = 0, k = 0;
  bool transpose_a = false, transpose_b = false;
  Tensor bias;  // f32
  Destination out;
  bool int16 = false;      // f32 operands may be rounded to 12 bits, where that is faster
  bool symmetric = false;  // the result is known to be, so half of it may be copied from the rest
};

// out = a_scale * a + b_scale * b, element by element. It also copies and converts.
struct Combine {
  Tensor a;
  float a_scale = 1;
  Tensor b;
  float b_scale = 1;
  Destination out;
};

struct Copy {
  Shape shape;
  Strided from, to;
  bool add = false;
};

// A comparison gives 1 or 0. kKeepIf gives a where b is not 0, kKeepUnless gives a where b is 0,
// and both give 0 elsewhere, even if a is not finite.
enum class BinaryOp {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kLess,
  kLessOrEqual,
  kEqual,
  kNotEqual,
  kKeepIf,
  kKeepUnless,
};
struct Binary {
  BinaryOp op;
  Strided a, b;  // the step along the last axis is 0 or 1
  Destination out;
};

enum class UnaryOp { kExp, kLog, kTanh, kSigmoid, kSqrt, kLogSigmoid };
struct Unary {
  UnaryOp op;
  Tensor x, y;
};

// out[outer, inner] = scale * the sum of x[outer, count, inner] over its middle axis.
struct Sum {
  Tensor x;
  int64_t outer = 1, count = 0, inner = 1;
  float scale = 1;
  Destination out;
};

// Those gradients of y = x weight' + bias that are wanted. A back end may compute them together.
struct LinearGradients {
  std::optional<Sum> bias;
  std::optional<Matmul> weight, input;
};
// One after another, by the kernels `sum` and `matmul`.
void compute_in_turn(const LinearGradients& gradients);

// The running sums of x[outer, count, inner] along its middle axis. Both tensors are f32.
struct Cumsum {
  Tensor x;
  int64_t outer = 1, count = 0, inner = 1;
  bool reverse = false;  // from the last element to the first
  Tensor out;
};

// y[outer, taken, inner] = x[outer, indices[outer, taken, inner], inner], where the middle axis of
// x has `count` elements. The indices are i32, and all else is f32.
struct Gather {
  Tensor indices;
  int64_t outer = 1, count = 0, taken = 0, inner = 1;
};

// Normalises `groups` neighbouring runs of gain.elements() columns in each row.
struct Norm {
  NormOptions options;
  int64_t first_column = 0, groups = 1;
  Tensor x;           // what is normalised; written first if there is a branch
  Tensor gain, bias;  // f32
  Tensor statistics;  // f32 [rows, groups, 2]: the mean and 1 / deviation
};
struct NormForward {
  Tensor stream, branch;  // x = stream_scale * stream + branch
  Tensor y;
};
struct NormGradients {
  Tensor y;
  Tensor x;  // what reached x by other paths
  Destination stream, branch, gain, bias;
};

// y = f(x + bias)
struct BiasActivation {
  Activation kind;
  Tensor x, bias;  // the bias is f32
};

// Row i of the result is scale * table[ids[i]].
struct Embedding {
  Tensor ids;  // i32
  float scale = 1;
};

// The mask is a hash of the sequence's key, the site and the element's place in its sequence.
struct Dropout {
  Tensor x;
  Tensor keys;  // i32 [sequences, 2]
  uint32_t site = 0;
  float rate = 0;
  Destination out;
};

struct Rope {
  RopeOptions options;
  Tensor x;  // [batch, length, packed width]
  bool inverse = false;
  Destination out;
};

// The queries are the first columns of `queries`, and [keys | values] the last of `keys_values`.
struct Attention {
  AttentionOptions options;
  Tensor queries, keys_values;  // [batch, length, any width]; they may be one tensor
  Tensor relative_bias;         // f32 [2n + 1, heads]: row n + query position - key position
  Tensor output;                // [batch, queries, query width]
  Tensor log_sums;              // f32 [batch, heads, queries]
  bool int16 = false;           // as in a Matmul
};
// What hooks may ask of the forward pass. All f32, and each needs those before it.
struct AttentionDetail {
  Tensor largest_scores, entropies;  // [batch, heads, queries]
  Tensor probabilities;              // [batch, heads, queries, keys], zeroed by the caller
};
struct AttentionGradients {
  Tensor output;
  Destination queries, keys_values;  // only what was read is written
  Tensor relative_bias;              // f32 [batch, 2n + 1, heads]
};

// y = RMSNorm(x) weight', with no gain. All are f32.
struct NormedLinear {
  Tensor x, weight;  // [rows, width] and [outputs, width]
  float epsilon = 0;
  Tensor y, scales;  // written by forward: [rows, outputs], and 1 / RMS for each row
};

// A row of each source is one or more runs of `width` columns. Counting those through all the
// sources, run j of the result is the sum over i of weights[i, j] times run i.
struct Mix {
  std::vector<Tensor> sources;
  Tensor weights;  // f32 [rows, runs in * runs out]
  int64_t width = 1;
};

// exp(logits), then rounds of dividing each row by its sum and then each column by its sum.
struct Sinkhorn {
  Tensor logits;  // f32 [matrices, size * size]
  int64_t size = 1, rounds = 1;
};

struct CrossEntropy {
  LossOptions options;
  Tensor logits;    // [rows, classes]
  Tensor targets;   // i32 [rows]
  Tensor log_sums;  // f32 [rows]
};

// A run of the flat parameter buffers that shares one treatment.
struct Segment {
  int64_t offset = 0, rows = 1, columns = 1;
  float rate = 0, decay = 0;
  bool lazy = false;  // Adam and SGD skip each row whose gradient is all zeros
};

// One optimizer update. It changes nothing if the gradient norm is not finite.
struct Update {
  std::span<const Segment> segments;
  Tensor values, gradients, first_moments, second_moments;  // f32, flat
  Tensor rounded_values;                                    // bf16, kept equal to `values`
  Tensor step;  // f32 [3]: the schedule's factor, 1 / (1 - beta1^t), 1 / (1 - beta2^t)
  Tensor gradient_norm;
  float clip_norm = 0;
  float beta1 = 0, beta2 = 0, epsilon = 0;  // beta1 is the momentum of SGD and Muon
  bool decoupled_decay = true;
  float direction_gain = 1;  // multiplies the directions that `descend` is given
};

}  // namespace kernel

struct Kernels {
  void (*zero)(const Tensor&);
  void (*combine)(const kernel::Combine&);
  void (*copy)(const kernel::Copy&);
  void (*convert)(const Tensor& from, const Tensor& to);  // i32 to f32, or back towards zero
  void (*binary)(const kernel::Binary&);
  void (*unary)(const kernel::Unary&);
  void (*unary_backward)(const kernel::Unary&, const Tensor& dy, const Destination& dx);
  void (*sum)(const kernel::Sum&);
  void (*cumsum)(const kernel::Cumsum&);
  void (*gather)(const kernel::Gather&, const Tensor& x, const Tensor& y);
  void (*gather_backward)(const kernel::Gather&, const Tensor& dy, const Tensor& dx);  // it adds
  // For each row of f32 x, the columns of its k largest values, largest first, as i32 [rows, k].
  // Ties go to the earlier column, and NaN counts as infinity.
  void (*top_k)(const Tensor& x, const Tensor& columns);
  void (*l2_norm)(const Tensor& x, const Tensor& norm);
  void (*matmul)(const kernel::Matmul&);
  void (*linear_backward)(const kernel::LinearGradients&);

  void (*softmax)(const Tensor& x, const Tensor& y);
  void (*softmax_backward)(const Tensor& y, const Tensor& dy, const Destination& dx);
  void (*log_softmax)(const Tensor& x, const Tensor& y);
  void (*log_softmax_backward)(const Tensor& y, const Tensor& dy, const Destination& dx);
  // For each row of f32 x, the first column that holds its largest value. `columns` is i32.
  void (*argmax)(const Tensor& x, const Tensor& columns);
  void (*cross_entropy)(const kernel::CrossEntropy&, const Tensor& losses);
  void (*cross_entropy_backward)(const kernel::CrossEntropy&, const Tensor& dlosses,
                                 const Destination& dlogits);

  void (*norm)(const kernel::Norm&, const kernel::NormForward&);
  void (*norm_backward)(const kernel::Norm&, const kernel::NormGradients&);
  void (*activation)(const kernel::BiasActivation&, const Tensor& y);
  void (*activation_backward)(const kernel::BiasActivation&, const Tensor& dy,
                              const Destination& dx, const Destination& dbias);
  void (*embedding)(const kernel::Embedding&, const Tensor& table, const Tensor& y);
  void (*embedding_backward)(const kernel::Embedding&, const Tensor& dy, const Destination& dtable);
  void (*dropout)(const kernel::Dropout&);
  void (*rope)(const kernel::Rope&);
  void (*attention)(const kernel::Attention&, const kernel::AttentionDetail&);
  void (*attention_backward)(const kernel::Attention&, const kernel::AttentionGradients&);

  void (*normed_linear)(const kernel::NormedLinear&);
  void (*normed_linear_backward)(const kernel::NormedLinear&, const Tensor& dy,
                                 const Destination& dx, const Destination& dweight);
  void (*mix)(const kernel::Mix&, const Tensor& y);
  void (*mix_backward)(const kernel::Mix&, const Tensor& dy,
                       const std::vector<Destination>& dsources, const Tensor& dweights);
  void (*sinkhorn)(const kernel::Sinkhorn&, const Tensor& y);
  void (*sinkhorn_backward)(const kernel::Sinkhorn&, const Tensor& dy, const Tensor& dlogits);

  void (*adam)(const kernel::Update&);
  void (*sgd)(const kernel::Update&);
  // An update in two halves, for an optimizer that works on the direction in between. The segments
  // are of one shape, and `directions` is f32 [segments, rows, columns]. The first half updates the
  // momentum and writes each look-ahead direction, scaled to a Frobenius norm of 1. The second
  // decays the weights and moves them against the direction.
  void (*nesterov)(const kernel::Update&, const Tensor& directions);
  void (*descend)(const kernel::Update&, const Tensor& directions);
};

// Calls visit(member, name) for each kernel, for what wraps them all, such as a profile. `member`
// is a std::integral_constant, so a wrapper can name its kernel without capturing anything.
template <typename Visit>
void for_each_kernel(const Visit& visit) {
#define TAPEFORMER_VISIT(kernel) \
  visit(std::integral_constant<decltype(&Kernels::kernel), &Kernels::kernel>(), #kernel)
  TAPEFORMER_VISIT(zero);
  TAPEFORMER_VISIT(combine);
  TAPEFORMER_VISIT(copy);
  TAPEFORMER_VISIT(convert);
  TAPEFORMER_VISIT(binary);
  TAPEFORMER_VISIT(unary);
  TAPEFORMER_VISIT(unary_backward);
  TAPEFORMER_VISIT(sum);
  TAPEFORMER_VISIT(cumsum);
  TAPEFORMER_VISIT(gather);
  TAPEFORMER_VISIT(gather_backward);
  TAPEFORMER_VISIT(top_k);
  TAPEFORMER_VISIT(l2_norm);
  TAPEFORMER_VISIT(matmul);
  TAPEFORMER_VISIT(linear_backward);
  TAPEFORMER_VISIT(softmax);
  TAPEFORMER_VISIT(softmax_backward);
  TAPEFORMER_VISIT(log_softmax);
  TAPEFORMER_VISIT(log_softmax_backward);
  TAPEFORMER_VISIT(argmax);
  TAPEFORMER_VISIT(cross_entropy);
  TAPEFORMER_VISIT(cross_entropy_backward);
  TAPEFORMER_VISIT(norm);
  TAPEFORMER_VISIT(norm_backward);
  TAPEFORMER_VISIT(activation);
  TAPEFORMER_VISIT(activation_backward);
  TAPEFORMER_VISIT(embedding);
  TAPEFORMER_VISIT(embedding_backward);
  TAPEFORMER_VISIT(dropout);
  TAPEFORMER_VISIT(rope);
  TAPEFORMER_VISIT(attention);
  TAPEFORMER_VISIT(attention_backward);
  TAPEFORMER_VISIT(normed_linear);
  TAPEFORMER_VISIT(normed_linear_backward);
  TAPEFORMER_VISIT(mix);
  TAPEFORMER_VISIT(mix_backward);
  TAPEFORMER_VISIT(sinkhorn);
  TAPEFORMER_VISIT(sinkhorn_backward);
  TAPEFORMER_VISIT(adam);
  TAPEFORMER_VISIT(sgd);
  TAPEFORMER_VISIT(nesterov);
  TAPEFORMER_VISIT(descend);
#undef TAPEFORMER_VISIT
}

// Those of the back end in use.
const Kernels& kernels();

}  // namespace tapeformer
