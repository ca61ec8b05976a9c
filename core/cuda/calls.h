// What the host asks of the GPU, as plain values. One call is one launch. Equal calls do the same
// work on the same addresses, which is how the back end can tell that a step repeats.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

namespace tapeformer::cuda {

// A thread takes this many neighbouring elements at a time, which in bf16 is one load of 16 bytes.
constexpr int kPack = 8;

// A tensor's elements on the device. It is absent if `data` is null.
struct Array {
  std::byte* data = nullptr;
  int64_t bytes = 0;
  bool bf16 = false;
  bool add = false;  // a store adds to what is there
  bool operator==(const Array&) const = default;
};

// ---- Work for the runtime and for cuBLAS

// From pinned host memory or, if `from` is null, zeros.
struct Fill {
  std::byte* to;
  const std::byte* from;
  size_t bytes;
  bool operator==(const Fill&) const = default;
};

// A stride is the distance from one stored row to the next.
struct Gemm {
  Array a, b, bias, out;  // the bias has the type of `out`
  int64_t batch, m, n, k;
  int64_t a_stride, b_stride, out_stride;
  bool transpose_a, transpose_b;
  bool operator==(const Gemm&) const = default;
};

// ---- Sums, which take place in a fixed order and so need no atomics

constexpr int kSumThreads = 256;

// From x[outer, terms, inner] to out[outer, parts, inner]. So many threads of a block share each
// pack of `out`. A long sum takes a second pass, over its parts.
struct Sums {
  Array x, out;
  int64_t outer, terms, parts, inner;
  int64_t blocks;
  int sharers;
  float scale;
  bool squares, root;  // of the terms, and of the result
  float least;         // that a root can be
  bool operator==(const Sums&) const = default;
};

struct ListedSums {
  int64_t first;  // block
  Sums sums;
};

// Those of a table of ListedSums, in one launch.
struct ManySums {
  Array table;
  int64_t blocks;
  int64_t bytes;  // of all their arrays
  bool operator==(const ManySums&) const = default;
};

// ---- Kernels whose threads work apart, on `count` items in all. An item is a pack of columns,
// unless a comment says otherwise. core/kernels.h has the kernels' meanings.

struct Combine {
  int64_t count, elements;
  Array a, b, out;
  float a_scale, b_scale;
  bool operator==(const Combine&) const = default;
};

// An item is an element.
struct Convert {
  int64_t count;
  Array from, to;
  bool to_integers;
  bool operator==(const Convert&) const = default;
};

constexpr int kAxes = 6;

struct Walk {
  Array array;
  int64_t offset = 0, strides[kAxes] = {};
  bool operator==(const Walk&) const = default;
};

// The packs run along the last axis.
struct Strided {
  enum Op {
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
    kCopy
  };
  int64_t count;
  Op op;
  Walk a, b, out;
  int64_t sizes[kAxes];
  bool operator==(const Strided&) const = default;
};

// Backward, if there is a `dy`.
struct Unary {
  enum Op { kExp, kLog, kTanh, kSigmoid, kSqrt, kLogSigmoid };
  int64_t count, elements;
  Op op;
  Array x, y, dy, dx;
  bool operator==(const Unary&) const = default;
};

// An item is one line along the middle axis of [outer, terms, inner].
struct RunningSums {
  int64_t count;
  Array x, out;
  int64_t terms, inner;
  bool reverse;
  bool operator==(const RunningSums&) const = default;
};

// Forward, an item is an element of y. Backward, it is a line of y along the middle axis, which is
// added to x in order, so that a repeated index needs no atomics.
struct Pick {
  int64_t count;
  Array indices, x, y;
  int64_t choices, taken, inner;
  bool backward;
  bool operator==(const Pick&) const = default;
};

// An item is a pack of every `parts`-th row. Backward, `y` is its gradient, and `dbias` gets
// [parts, columns of x].
struct Activate {
  enum Kind { kRelu, kGelu, kGeluTanh, kReluSquared, kSwiGlu, kGeGlu, kGeGluExact };
  int64_t count;
  Kind kind;
  int64_t rows, parts, width;
  Array x, bias, y, dx, dbias;
  bool operator==(const Activate&) const = default;
};

struct Lookup {
  int64_t count;
  Array ids, table, y;
  int64_t width;
  float scale;
  bool operator==(const Lookup&) const = default;
};

constexpr int kRowsInAWindow = 16;

// Adds each of `rows` to the row of the table that its id names. `sorted` has pairs of an id and
// its place, in order of id, and an item is a pack of one window of those. The window where a run
// of equal ids starts adds its share to the table. Each later one leaves its share in `carried`,
// whose rows the next pass adds in the same way, taking every `spread`-th id.
struct AddRows {
  int64_t count;
  Array sorted, rows, table, carried;
  int64_t row_count, width, spread;
  float scale;
  bool operator==(const AddRows&) const = default;
};

struct Drop {
  int64_t count;
  Array x, keys, out;
  int64_t per_sequence;
  uint32_t site;
  float rate;
  bool operator==(const Drop&) const = default;
};

// A row of cosines and then sines for each position. An item is one angle.
struct Angles {
  int64_t count;
  Array positions, frequencies, table;  // the frequencies are doubles
  int64_t pairs;
  bool operator==(const Angles&) const = default;
};

// An item is a pack of pairs of columns. Row r of x takes row first_position + r % length of
// `angles`.
struct Rotate {
  int64_t count;
  Array x, angles, out;
  int64_t length, first_position, heads, rotated_heads, head_size;
  float direction;
  bool operator==(const Rotate&) const = default;
};

// Run j of a row of `out` is the sum over i of its weight (first + i step_in + j step_out) times
// run i of x.
struct Blend {
  int64_t count;
  Array x, weights, out;
  int64_t width, runs_in, runs_out, weights_in_row, first, step_in, step_out;
  bool operator==(const Blend&) const = default;
};

// An item is a matrix. `sums` keeps each pass's divisors. Backward, if there is a `dy`.
struct Sinkhorn {
  int64_t count;
  Array logits, y, sums, dy, dlogits;
  int64_t size, passes;
  bool operator==(const Sinkhorn&) const = default;
};

// A run of the flat parameters. One that is not a lazy table counts as a single row.
struct Piece {
  int64_t first;  // item
  int64_t offset, offset_in_directions, columns;
  float rate, decay;
  bool lazy;
};

struct Update {
  enum Rule { kAdam, kSgd, kNesterov, kDescend };
  int64_t count;
  Rule rule;
  Array pieces, values, gradients, first_moments, second_moments, rounded, step, gradient_norm,
      directions;
  float clip_norm, beta1, beta2, epsilon, direction_gain;
  bool decoupled_decay;
  bool operator==(const Update&) const = default;
};

// ---- Kernels in which a team of threads shares each of `count` rows of `width` columns

// Backward, if there is a `dy`.
struct Softmax {
  int64_t count, width;
  Array x, y, dy, dx;
  bool logarithm = false;
  bool operator==(const Softmax&) const = default;
};

struct Argmax {
  int64_t count, width, stride;
  Array x, columns;
  bool operator==(const Argmax&) const = default;
};

struct Largest {
  int64_t count, width;
  Array x, columns;
  int64_t k;
  bool operator==(const Largest&) const = default;
};

// Backward, if there is a `dlogits`: `losses` is then their gradient.
struct CrossEntropy {
  int64_t count, width, stride, gradient_stride;
  Array logits, targets, log_sums, losses, dlogits;
  float smoothing, z_loss;
  bool operator==(const CrossEntropy&) const = default;
};

// Up to this many packs, each thread of a norm's team keeps one in its registers.
constexpr int kLargestNormTeam = 512;

// A row here is one group of columns, and team t of `teams` takes the rows t, t + teams, ...
// Forward, `stream` and `branch` are inputs, as in add_norm. Backward, `y` is its gradient, they
// get theirs, `other` is what else reached x, and each team leaves its share in a row of `dgain`
// and of `dbias`.
struct Norm {
  int64_t count, width, teams;
  int team_size;  // a power of two up to a warp, or whole warps
  bool backward, centred;
  int64_t stride, first_column, groups;
  float epsilon, stream_scale;
  Array x, gain, bias, statistics, y, stream, branch, other, dgain, dbias;
  bool operator==(const Norm&) const = default;
};

// The gradient of a Blend's weights. A row here is one pair of runs, of x and of the `out`
// gradient.
struct BlendSlopes {
  int64_t count, width;
  Blend blend;
  bool operator==(const BlendSlopes&) const = default;
};

// ---- Attention

struct Attention {
  enum Pass {
    kForward,
    kDots,       // of each query's output with its gradient, which the next two need
    kGradients,  // of the queries, keys and values
    kBias,       // its gradient
  };
  Pass pass;
  bool tiled;  // on tensor cores
  int64_t batch, heads, key_heads, size;
  int64_t queries, keys, stored_keys;  // a cache has room for more keys than can be seen
  int64_t query_columns, key_columns;  // of the tensors, which may hold more than is read
  int64_t first_query, window, distances;
  bool causal;
  float scale, cap;
  Array q, kv, bias, prefix_lengths, key_lengths, key_starts, out, log_sums;
  Array largest_scores, entropies, probabilities;
  Array dout, dots, dq, dkv, dbias;
  bool operator==(const Attention&) const = default;
};

using Call =
    std::variant<Fill, Gemm, Sums, ManySums, Combine, Convert, Strided, Unary, RunningSums, Pick,
                 Activate, Lookup, AddRows, Drop, Angles, Rotate, Blend, Sinkhorn, Update, Softmax,
                 Argmax, Largest, CrossEntropy, Norm, BlendSlopes, Attention>;

}  // namespace tapeformer::cuda
